package controller

import (
	"context"
	"sync"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

const watchRetry = 2 * time.Second

// A providedLease is a lease and the provider that granted it.
type providedLease struct {
	wire.Lease
	provider wire.Provider
}

// leases returns the BINDING and ACTIVE leases that match.
func (d *directory) leases(match func(wire.Lease) bool) []providedLease {
	d.mu.Lock()
	defer d.mu.Unlock()
	var leases []providedLease
	for _, m := range d.members {
		for _, l := range m.leases {
			if l.State <= wire.StateActive && match(l) {
				leases = append(leases, providedLease{l, m.Provider})
			}
		}
	}
	return leases
}

// lease returns one that has not ENDED, or says whether it is known to have.
func (d *directory) lease(provider string, id wire.LeaseID) (_ *wire.Lease, ended bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	m, ok := d.members[provider]
	if !ok {
		return nil, false
	}
	if l, ok := m.leases[id]; ok {
		return &l, false
	}
	return nil, m.whole
}

// run watches the leases of every provider, and reports those that were lost.
func (d *directory) run(ctx context.Context, lost func(providedLease)) {
	var watches sync.WaitGroup
	defer watches.Wait()
	for d.joined.Sleep(ctx, time.Hour) {
		d.mu.Lock()
		for _, m := range d.members {
			if !m.watched {
				m.watched = true
				watches.Go(func() { d.follow(ctx, m, lost) })
			}
		}
		d.mu.Unlock()
	}
}

func (d *directory) follow(ctx context.Context, m *member, lost func(providedLease)) {
	for {
		d.mu.Lock()
		provider, forgotten := m.Provider, time.Since(m.heardAt) > forgetAfter
		if m.leases, m.whole = map[wire.LeaseID]wire.Lease{}, false; forgotten {
			delete(d.members, provider.Name)
		}
		d.mu.Unlock()
		if forgotten {
			return
		}
		var losses []wire.Lease // Held back until the listing is whole, as a later lease may excuse one.
		err := control.Stream(ctx, d.client, control.ProviderPeer(provider), wire.LeaseWatch, wire.Empty{}, func(events wire.LeaseEvents) error {
			if losses = append(losses, d.record(m, events)...); events.Synced {
				for _, l := range losses {
					lost(providedLease{l, provider})
				}
				losses = nil
			}
			return nil
		})
		if !pace.Sleep(ctx, pace.Jitter(watchRetry)) {
			return
		}
		d.log.Debug("watching a provider again", "provider", provider.Name, "err", err)
	}
}

func (d *directory) record(m *member, events wire.LeaseEvents) (lost []wire.Lease) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mirrors.changed(m.Provider.Name, events.Leases, events.Synced && !m.whole) // They wait for mu.
	m.whole = events.Synced
	for _, l := range events.Leases {
		if m.leases[l.ID] = l; l.State == wire.StateEnded {
			delete(m.leases, l.ID)
		}
		if l.Reason.IsLoss() {
			lost = append(lost, l)
		}
	}
	return lost
}
