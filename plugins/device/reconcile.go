package device

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"

	"fabricbios.io/fabricbios/pkg/keeper"
)

const (
	reconcileInterval = 15 * time.Second
	stepTimeout       = 30 * time.Second
)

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
	var errs []error
	for _, h := range m.Keeper.List(keyPrefix) {
		errs = append(errs, m.releaseIfGone(ctx, h))
	}
	claims, err := m.claims()
	if err != nil {
		return errors.Join(append(errs, err)...)
	}
	claimed := map[string]bool{}
	for _, c := range claims {
		errs = append(errs, m.catchUp(ctx, c))
		for _, dir := range c.dirs {
			claimed[dir] = true
		}
	}
	return errors.Join(append(errs, m.dirs.removeUnclaimed(claimed))...)
}

func (m *manager) releaseIfGone(ctx context.Context, h keeper.Holding) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if gone, err := m.Pods.Gone(ctx, h.Pods[0]); !gone {
		return err
	}
	unlock, err := m.locks.Lock(ctx, h.Key)
	if err != nil {
		return err
	}
	defer unlock()
	return errors.Join(m.Keeper.Release(ctx, h.Key), m.dirs.withdraw(h.Key))
}

// catchUp leases for a pod that started without PreStartContainer, which the kubelet
// skips between its own restart and our registration.
func (m *manager) catchUp(ctx context.Context, c claim) error {
	pod := m.Pods.Get(c.podUID)
	if _, held := m.Keeper.Get(c.key()); held || pod == nil || pod.Status.Phase != corev1.PodRunning || pod.DeletionTimestamp != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return m.fulfil(ctx, c)
}
