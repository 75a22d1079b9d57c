package device

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	reconcileInterval = 15 * time.Second
	stepTimeout       = 30 * time.Second
)

// refusals are a provider's word that a pod may not have a device, as against its silence.
var refusals = []wire.Status{wire.Barred, wire.Fenced, wire.Held, wire.Exhausted}

func (m *manager) reconcileUntil(ctx context.Context) {
	for {
		if err := m.reconcile(ctx); err != nil && ctx.Err() == nil {
			m.Log.Warn("cannot reconcile devices yet", "err", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-m.Pods.Changed():
		case <-time.After(reconcileInterval):
		}
	}
}

func (m *manager) reconcile(ctx context.Context) error {
	released := m.releaseGone(ctx)
	all, err := m.claims()
	if err != nil || !m.Pods.Synced() {
		return errors.Join(released, err)
	}
	claimed := map[string]bool{}
	for _, c := range all {
		err, claimed[c.dir] = errors.Join(err, m.catchUp(ctx, c, all)), m.live(c)
	}
	return errors.Join(released, err, m.dirs.removeUnclaimed(claimed))
}

// releaseGone frees the leases of ended pods side by side, as a teardown may be slow.
func (m *manager) releaseGone(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	var group errgroup.Group
	for _, h := range m.Keeper.List(keyPrefix) {
		group.Go(func() error { return m.releaseIfGone(ctx, h) })
	}
	return group.Wait()
}

func (m *manager) releaseIfGone(ctx context.Context, h keeper.Holding) error {
	if gone, err := m.Pods.Gone(ctx, h.Pods[0]); !gone {
		return err
	}
	if err := vacate(ctx, h); err != nil {
		return err
	}
	unlock, err := m.locks.Lock(ctx, h.Pods[0].UID)
	if err != nil {
		return err
	}
	defer unlock()
	// The directories go first, so that no container of the pod starts any more.
	return errors.Join(m.dirs.withdraw(h.Key), m.Keeper.Release(ctx, h.Key))
}

// catchUp leases for a pod that started without PreStartContainer, which the kubelet
// skips between its own restart and our registration. Only RDMA can start so.
func (m *manager) catchUp(ctx context.Context, c claim, all []claim) error {
	pod := m.Pods.Get(c.podUID)
	if m.Classes[c.resource].Kind != wire.KindNIC || pod == nil || pod.Status.Phase != corev1.PodRunning || pod.DeletionTimestamp != nil || !m.neverLeased(c) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	err := m.fulfil(ctx, c, all)
	if _, held := m.Keeper.Get(c.deviceKey()); held || m.Cgroups == "" || !slices.Contains(refusals, wire.StatusOf(err)) {
		return err
	}
	return errors.Join(err, m.evict(ctx, c, all))
}

// neverLeased reports whether a claim lacks something, and not for having lost it.
func (m *manager) neverLeased(c claim) bool {
	keys := m.keys(c)
	lost := func(key string) bool { h, _ := m.Keeper.Get(key); return h.Lost != 0 }
	return !slices.Equal(m.dirs.keysOf(c.dir), keys) && !slices.ContainsFunc(keys, lost)
}

// evict stops the containers that have a NIC on which they were refused a lease.
func (m *manager) evict(ctx context.Context, c claim, all []claim) error {
	port, err := m.portOf(c)
	if err != nil {
		return err
	}
	number, err := cgroup.DeviceAt(port.Node)
	if err != nil {
		return err
	}
	params, _, err := m.user(c, all)
	if err != nil {
		return err
	}
	return cgroup.Access{Pod: params, Devices: []cgroup.Device{number}}.CutOff(ctx)
}
