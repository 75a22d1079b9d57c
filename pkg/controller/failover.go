package controller

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

const failoversAtOnce = 16

// failOverNode frees the pods of a NotReady node to start elsewhere, or tells them why not.
func (c *Controller) failOverNode(ctx context.Context, node string, hold error) {
	ctx, cancel := context.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	pods, err := c.cfg.Kube.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: kube.OnNode(node)})
	if err != nil {
		c.cfg.Log.Warn("cannot list the pods of a NotReady node", "node", node, "err", err)
		return
	}
	var group errgroup.Group
	group.SetLimit(failoversAtOnce)
	for _, pod := range pods.Items {
		volumes, obstacle := c.failoverVolumes(&pod)
		if len(volumes) == 0 || pod.Spec.NodeName != node || kube.Finished(&pod) {
			continue
		}
		group.Go(func() error {
			err := cmp.Or(obstacle, hold)
			if err == nil {
				err = c.failOver(ctx, &pod, volumes)
			}
			if err != nil && ctx.Err() == nil {
				return kube.WarnOnce(ctx, c.cfg.Kube, &pod, digest(err.Error())[:8], "FailoverHeld", fmt.Sprintf("Node %s is NotReady, and the pod stays on it: %v", node, err))
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		c.cfg.Log.Warn("cannot tell a pod why it does not fail over", "node", node, "err", err)
	}
}

// failoverVolumes returns a pod's volumes that ask for failover, and an error if it
// has another that it could go on writing to beside its successor.
func (c *Controller) failoverVolumes(pod *corev1.Pod) (volumes []wire.VolumeHandle, obstacle error) {
	for _, v := range pod.Spec.Volumes {
		if handle, ok := c.failoverVolume(pod.Namespace + "/" + claimOf(pod, v)); ok {
			volumes = append(volumes, handle)
		} else if !staysOnNode(v.VolumeSource) {
			obstacle = fmt.Errorf("its volume %q is not a claim of %s with failover", v.Name, c.cfg.Driver)
		}
	}
	return volumes, obstacle
}

func (c *Controller) failoverVolume(claim string) (wire.VolumeHandle, bool) {
	found, _ := c.volumes.GetIndexer().ByIndex(byClaim, claim) // It fails only for an unknown index.
	if len(found) != 1 {
		return wire.VolumeHandle{}, false
	}
	pv, _ := found[0].(*corev1.PersistentVolume)
	handle, err := wire.ParseVolumeHandle(pv.Spec.CSI.VolumeHandle)
	return handle, err == nil && strings.EqualFold(strings.TrimSpace(pv.Spec.CSI.VolumeAttributes["failover"]), "true")
}

// An inline CSI volume lives and dies with its pod.
func staysOnNode(v corev1.VolumeSource) bool {
	return v.EmptyDir != nil || v.HostPath != nil || v.ConfigMap != nil || v.Secret != nil ||
		v.Projected != nil || v.DownwardAPI != nil || v.Image != nil || v.CSI != nil
}

// failOver deletes a pod without its kubelet's word, once every provider has given its own.
func (c *Controller) failOver(ctx context.Context, pod *corev1.Pod, volumes []wire.VolumeHandle) error {
	node := pod.Spec.NodeName
	heard, err := c.directory.heardWithin(ctx, staleAfter)
	if err != nil {
		return err
	}
	// Taking some of its volumes would harm a pod that may be well, and gain nothing.
	for _, v := range volumes {
		if !slices.ContainsFunc(heard, func(a wire.Announcement) bool { return a.Provider.Name == v.Provider }) {
			return fmt.Errorf("provider %s, which has its volume %s, is down too", v.Provider, v.Volume.Name)
		}
	}
	// A pod that has begun to lose its volumes is of no use, even if its node comes back now.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	var evictions errgroup.Group
	for _, v := range volumes {
		evictions.Go(func() error {
			_, err := call(ctx, c.directory, v.Provider, wire.VolumeEvict, wire.EvictRequest{Volume: v.Volume, Holder: node, Pod: kube.Ref(pod), Note: "failover: the holder's node is NotReady"})
			return err
		})
	}
	if err := evictions.Wait(); err != nil {
		return fmt.Errorf("a teardown is not confirmed: %w", err)
	}

	c.cfg.Log.Info("failing a pod over", "pod", kube.Ref(pod), "node", node)
	force := metav1.NewPreconditionDeleteOptions(string(pod.UID))
	force.GracePeriodSeconds = new(int64(0))
	if err := c.cfg.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *force); err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
		return err
	}
	message := fmt.Sprintf("Node %s is NotReady and is cut off from the pod's volumes, so the pod was force-deleted", node)
	if err := kube.WarnOnce(ctx, c.cfg.Kube, pod, "done", "FailedOver", message); err != nil {
		c.cfg.Log.Warn("cannot record a failover", "pod", kube.Ref(pod), "err", err)
	}
	return nil
}
