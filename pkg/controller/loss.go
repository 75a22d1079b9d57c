package controller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"

	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

const lossWorkers = 4

// losses tells pods of the leases that they lost, and deletes them unless their
// class says to keep them. Providers repeat their losses at every new watch, so
// each step is safe to repeat.
type losses struct {
	kube      kubernetes.Interface
	directory *directory
	log       *slog.Logger
	queue     workqueue.TypedRateLimitingInterface[loss]
}

// A loss is one pod's share of a lost lease.
type loss struct {
	pod      wire.Pod
	node     string
	lease    wire.LeaseID
	provider string
	resource wire.ResourceID
	reason   wire.Reason
	onLoss   wire.OnLoss
	endedAt  time.Time
}

func newLosses(client kubernetes.Interface, d *directory, log *slog.Logger) *losses {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[loss](100*time.Millisecond, 30*time.Second)
	return &losses{kube: client, directory: d, log: log, queue: workqueue.NewTypedRateLimitingQueue(backoff)}
}

func (q *losses) add(l providedLease) {
	for _, pod := range l.Pods {
		q.queue.Add(loss{pod, l.Holder, l.ID, l.provider.Name, l.Resource, l.Reason, l.Terms.OnLoss, l.EndedAt})
	}
}

func (q *losses) run(ctx context.Context) {
	var workers sync.WaitGroup
	for range lossWorkers {
		workers.Go(func() {
			for q.next(ctx) {
			}
		})
	}
	<-ctx.Done()
	q.queue.ShutDown()
	workers.Wait()
}

func (q *losses) next(ctx context.Context) bool {
	l, stopped := q.queue.Get()
	if stopped {
		return false
	}
	defer q.queue.Done(l)
	if err := q.handle(ctx, l); err != nil && ctx.Err() == nil {
		q.log.Warn("cannot act on a lost lease yet", "lease", l.lease, "pod", l.pod, "err", err)
		q.queue.AddRateLimited(l)
	} else {
		q.queue.Forget(l)
	}
	return true
}

func (q *losses) handle(ctx context.Context, l loss) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pod, err := kube.LivePod(ctx, q.kube, l.node, l.pod)
	if pod == nil || q.leasedAgain(l) {
		return err
	}
	fate := "the pod is being deleted"
	if l.onLoss == wire.OnLossKeep {
		fate = "the pod is kept, without it (onLoss: keep)"
	}
	message := fmt.Sprintf("Lease %s on %s of provider %s has ended (%s); %s", l.lease, l.resource, l.provider, l.reason, fate)
	warnErr := kube.WarnOnce(ctx, q.kube, pod, l.lease.String(), "LeaseLost", message)
	if l.onLoss == wire.OnLossKeep || pod.DeletionTimestamp != nil {
		return warnErr
	}
	q.log.Info("deleting a pod that lost its lease", "pod", l.pod, "lease", l.lease, "reason", l.reason)
	err = q.kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(l.pod.UID))
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		err = nil
	}
	return errors.Join(warnErr, err)
}

// leasedAgain reports whether the pod has got over an old loss, as after its node's reboot.
func (q *losses) leasedAgain(l loss) bool {
	return l.reason != wire.ReasonRevoked && len(q.directory.leases(func(later wire.Lease) bool {
		return later.Resource.Kind() == l.resource.Kind() && later.GrantedAt.After(l.endedAt) && slices.Contains(later.Pods, l.pod)
	})) > 0
}
