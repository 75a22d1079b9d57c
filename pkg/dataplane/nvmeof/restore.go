package nvmeof

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	restoreRetry = 2 * time.Second
	// Recover waits this long for the first attempt. Longer could cost every lease its life.
	restorePatience = 10 * time.Second
)

// A backlog is the exports of an earlier boot that are not back yet, because their
// address or their disk is not. They are tried until their leases end.
type backlog struct {
	// turn is held while some of them are being exported.
	turn chan struct{}

	mu     sync.Mutex
	leases map[wire.LeaseID]lease.Lease
	cause  error
}

func (b *backlog) list() []lease.Lease {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Values(b.leases))
}

func (b *backlog) has(l lease.Lease) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, ok := b.leases[l.ID]
	return ok
}

func (b *backlog) add(l lease.Lease) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.leases[l.ID] = l
}

// tried records an attempt. A nil error takes the lease off.
func (b *backlog) tried(l lease.Lease, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil {
		delete(b.leases, l.ID)
	} else {
		b.cause = err
	}
}

func (b *backlog) err() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.leases) == 0 || b.cause == nil {
		return nil
	}
	return fmt.Errorf("%d exports are not back since the reboot: %w", len(b.leases), b.cause)
}

func (b *backlog) inTurn(ctx context.Context, fn func()) error {
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
		fn()
		return nil
	case <-ctx.Done():
		return fmt.Errorf("exports are still being restored: %w", context.Cause(ctx))
	}
}

// drop returns once a lease cannot be exported any more.
func (b *backlog) drop(ctx context.Context, l lease.Lease) error {
	b.tried(l, nil)
	return b.inTurn(ctx, func() {})
}

// Run implements lease.Runner.
func (t *Target) Run(ctx context.Context) {
	defer t.helpers.keep()()
	for pace.Sleep(ctx, restoreRetry) {
		t.restore(ctx)
	}
}

// restore exports the backlog together, so that no port opens before its subsystems exist.
func (t *Target) restore(ctx context.Context) {
	ready := slices.DeleteFunc(t.backlog.list(), func(l lease.Lease) bool {
		err := t.activate(l.Resource)
		if err != nil {
			t.backlog.tried(l, err)
		}
		return err != nil
	})
	if len(ready) == 0 {
		return
	}
	_ = t.backlog.inTurn(ctx, func() { // If ctx ends first, they stay in the backlog.
		ready = slices.DeleteFunc(ready, func(l lease.Lease) bool { return !t.backlog.has(l) })
		for i, err := range t.run(ctx, stepExport, ready...) {
			t.backlog.tried(ready[i], err)
		}
	})
}

// Recover checks the exports of this boot, and rebuilds those of an earlier one.
// What it cannot rebuild yet is left to Run.
func (t *Target) Recover(ctx context.Context, leases []lease.Lease) map[wire.LeaseID]error {
	var current []lease.Lease
	for _, l := range leases {
		if l.EarlierBoot {
			t.backlog.add(l)
		} else {
			current = append(current, l)
		}
	}
	restored := pace.NewWakeup()
	go func() {
		t.restore(context.WithoutCancel(ctx))
		restored.Ring()
	}()
	restored.Sleep(ctx, restorePatience)

	lost := map[wire.LeaseID]error{}
	for i, err := range t.run(ctx, stepCheck, current...) {
		lost[current[i].ID] = err
	}
	return lost
}
