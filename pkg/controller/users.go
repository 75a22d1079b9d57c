package controller

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/capability"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

const callTimeout = 45 * time.Second

func (c *Controller) persistentVolume(handle wire.VolumeHandle) (*corev1.PersistentVolume, error) {
	if !c.volumes.HasSynced() {
		return nil, wire.Errorf(wire.Unavailable, "the controller has not listed the PersistentVolumes yet")
	}
	found, err := c.volumes.GetIndexer().ByIndex(byHandle, handle.String())
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, wire.Errorf(wire.NotFound, "no PersistentVolume has the handle %s", handle)
	case len(found) > 1:
		return nil, wire.Errorf(wire.Conflict, "%d PersistentVolumes have the handle %s; delete all but one", len(found), handle)
	}
	pv, _ := found[0].(*corev1.PersistentVolume)
	return pv, nil
}

// claimOf returns the name of the claim behind a pod's volume, or nothing.
func claimOf(pod *corev1.Pod, v corev1.Volume) string {
	switch {
	case v.PersistentVolumeClaim != nil:
		return v.PersistentVolumeClaim.ClaimName
	case v.Ephemeral != nil:
		return pod.Name + "-" + v.Name
	}
	return ""
}

// boundClaim returns NAMESPACE/NAME, or nothing.
func boundClaim(pv *corev1.PersistentVolume) string {
	if claim := pv.Spec.ClaimRef; claim != nil && pv.Status.Phase == corev1.VolumeBound {
		return claim.Namespace + "/" + claim.Name
	}
	return ""
}

// usersOf asks the API server for a node's unfinished pods that use a volume.
func (c *Controller) usersOf(ctx context.Context, pv *corev1.PersistentVolume, node string) ([]corev1.Pod, error) {
	claim := pv.Spec.ClaimRef
	// A released volume still names its old claim, and anyone may make a new one of that name.
	if claim == nil || claim.Name == "" || pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed {
		return nil, nil
	}
	pods, err := c.cfg.Kube.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: kube.OnNode(node)})
	if err != nil {
		return nil, wire.Errorf(wire.Unavailable, "list the pods of node %q: %w", node, err)
	}
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		return pod.Spec.NodeName != node || kube.Finished(&pod) || !slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
			return claimOf(&pod, v) == claim.Name
		})
	}), nil
}

// sweep revokes the volume leases that no pod on their holder's node uses, such as
// one whose kubelet never unstaged it. It takes two looks in a row, so that an
// ordinary unstage has the time to finish.
func (c *Controller) sweep(ctx context.Context) {
	var suspects map[wire.LeaseID]bool
	for pace.Sleep(ctx, cmp.Or(c.cfg.SweepInterval, time.Minute)) {
		unused := map[wire.LeaseID]bool{}
		for _, l := range c.directory.leases(func(l wire.Lease) bool { return l.Resource.Kind() == wire.KindVolume }) {
			if unused[l.ID] = c.unused(ctx, l); unused[l.ID] && suspects[l.ID] {
				c.revoke(ctx, l, "no pod on the holder's node uses the volume")
			}
		}
		suspects = unused
	}
}

// unused is false when in doubt.
func (c *Controller) unused(ctx context.Context, l providedLease) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	name, err := wire.ParseVolumeName(l.Resource.Name())
	if err != nil {
		return false
	}
	pv, err := c.persistentVolume(wire.VolumeHandle{Provider: l.provider.Name, Volume: name})
	if err == nil {
		users, err := c.usersOf(ctx, pv, l.Holder)
		if err != nil || len(users) > 0 {
			return false
		}
	}
	// The PersistentVolume may have been forced away from under a pod that still runs.
	return !slices.ContainsFunc(l.Pods, func(ref wire.Pod) bool {
		pod, err := kube.LivePod(ctx, c.cfg.Kube, l.Holder, ref)
		return pod != nil || err != nil
	})
}

func (c *Controller) revoke(ctx context.Context, l providedLease, note string) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	signed, err := capability.Revoke(c.self, l.provider.Name, l.ID, note)
	if err == nil {
		_, err = control.Call(ctx, c.client, control.ProviderPeer(l.provider), wire.RevokeBroadcast, signed)
	}
	if err != nil {
		c.cfg.Log.Warn("cannot revoke a lease", "lease", l.ID, "why", note, "err", err)
		return
	}
	c.cfg.Log.Info("revoked a lease", "lease", l.ID, "why", note)
}
