package controller_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	kubetesting "k8s.io/client-go/testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// With onLoss: keep, only a failover deletes its pods.
func failoverPV(name, claim, handle string) *corev1.PersistentVolume {
	pv := newPV("keep")
	pv.Name, pv.Spec.ClaimRef.Name, pv.Spec.CSI.VolumeHandle, pv.Status.Phase = name, claim, handle, corev1.VolumeBound
	pv.Spec.CSI.VolumeAttributes["failover"] = "true"
	return pv
}

func claimed(name string) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name}}
}

// newOutage has four nodes, and a pod on n1 with a leased volume that asks for failover.
func newOutage(t *testing.T, more corev1.VolumeSource, objects ...runtime.Object) (cluster, *corev1.Pod, wire.LeaseID) {
	t.Helper()
	pod := newPod("user", "n1", true)
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "more", VolumeSource: more})
	c := newCluster(t, append(objects, pod, failoverPV("pv", "claim", handle.String()), inZone("n1", ""), inZone("n2", ""), inZone("n3", ""), inZone("n4", ""))...)
	h, err := c.acquire(wire.TokenRequest{Volume: &handle})
	check.OK(t, err)
	return c, pod, h.ID
}

var scratch = corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}

func (c cluster) setReady(name string, status corev1.ConditionStatus, ago time.Duration) {
	node := inZone(name, "")
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: status, LastTransitionTime: metav1.NewTime(time.Now().Add(-ago))}}
	_, err := c.api.CoreV1().Nodes().Update(c.t.Context(), node, metav1.UpdateOptions{})
	check.OK(c.t, err)
}

func (c cluster) awaitEvent(reason, text string) {
	c.t.Helper()
	check.Eventually(c.t, "there is a "+reason+" Event with "+text, func() bool {
		return slices.ContainsFunc(c.awaitEvents(1), func(e corev1.Event) bool { return e.Reason == reason && strings.Contains(e.Message, text) })
	})
}

func TestFailoverDeletesAPodOnlyAfterTheTeardown(t *testing.T) {
	c, pod, id := newOutage(t, scratch)
	c.n2.Kernel.On(leasetest.Teardown, func(lease.Lease) error { return errors.New("stuck") })
	c.setReady("n3", corev1.ConditionUnknown, time.Hour) // An old outage is no reason to hold back.
	c.setReady("n1", corev1.ConditionUnknown, 0)
	c.awaitEvent("FailoverHeld", "stuck")
	check.Equal(t, c.exists(pod), true)

	c.n2.Kernel.On(leasetest.Teardown, nil)
	_, err := control.Call(t.Context(), c.Member(t, identity.Operator, "test").Client, c.n2.Peer, wire.ResourceRemediate, wire.RemediateRequest{Resource: handle.Volume.Resource()})
	check.OK(t, err)
	c.awaitEvent("FailedOver", "n1")
	check.Equal(t, []any{c.exists(pod), c.n2.Kernel.Bound(id), c.n2.Lease(t, id).Reason}, []any{false, false, wire.ReasonRevoked})
	for _, action := range c.api.Actions() {
		if deletion, ok := action.(kubetesting.DeleteAction); ok && action.Matches("delete", "pods") {
			options := deletion.GetDeleteOptions()
			check.Equal(t, []any{*options.GracePeriodSeconds, *options.Preconditions.UID}, []any{int64(0), pod.UID})
		}
	}
}

func TestFailoverBarsAPodThatHasNoLeaseAndSparesAnotherHolder(t *testing.T) {
	stuck, successor := newPod("stuck", "n1", true), newPod("successor", "n2", true)
	c := newCluster(t, stuck, successor, failoverPV("pv", "claim", handle.String()), inZone("n1", ""))
	c.keeper, _ = c.n2.Keeper(t, 0)
	h, err := c.acquire(wire.TokenRequest{Volume: &handle})
	check.OK(t, err)

	agent := c.Member(t, identity.Agent, "n1")
	earlier, err := control.Call(t.Context(), agent.Client, c.Peer(), wire.TokenMint, wire.TokenRequest{Pod: kube.Ref(stuck), Volume: &handle})
	check.OK(t, err)

	c.setReady("n1", corev1.ConditionFalse, 0)
	c.awaitEvent("FailedOver", "n1")
	check.Equal(t, []bool{c.exists(stuck), c.exists(successor), c.n2.Kernel.Bound(h.ID)}, []bool{false, true, true})

	check.OK(t, c.keeper.Release(t.Context(), h.Key))
	_, err = control.Call(t.Context(), agent.Client, c.n2.Peer, wire.LeaseAlloc, wire.AllocRequest{Token: earlier.Token})
	check.Is(t, err, wire.Barred)
}

func TestFailoverHoldsBack(t *testing.T) {
	plain := failoverPV("plain", "plain", "n2/default/plain")
	delete(plain.Spec.CSI.VolumeAttributes, "failover")
	for name, test := range map[string]struct {
		more corev1.VolumeSource
		down []string
		want string
	}{
		"for another driver's claim":   {more: claimed("foreign"), want: `"more" is not a claim`},
		"for a claim without failover": {more: claimed("plain"), want: `"more" is not a claim`},
		"for an inline network volume": {more: corev1.VolumeSource{ISCSI: &corev1.ISCSIVolumeSource{}}, want: `"more" is not a claim`},
		"for a provider that is down":  {more: claimed("far"), want: "provider n9"},
		"in a mass outage":             {more: scratch, down: []string{"n3"}, want: "2 of 4 nodes"},
	} {
		t.Run(name, func(t *testing.T) {
			c, pod, id := newOutage(t, test.more, plain, failoverPV("far", "far", "n9/default/far"))
			for _, node := range append(test.down, "n1") {
				c.setReady(node, corev1.ConditionUnknown, 0)
			}
			c.awaitEvent("FailoverHeld", test.want)
			check.Equal(t, []bool{c.exists(pod), c.n2.Kernel.Bound(id)}, []bool{true, true})
		})
	}
}
