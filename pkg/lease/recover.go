package lease

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

// recover resumes each stored lease where it stopped.
func (t *Table) recover() error {
	active, reaped := map[wire.Kind][]*entry{}, map[wire.LeaseID]bool{}
	for _, id := range t.claims() {
		reaped[id] = true
	}
	t.mu.Lock()
	for _, e := range t.entries {
		if t.resume(e, reaped[e.Lease.ID]); e.Lease.State == wire.StateActive {
			kind := e.Lease.Resource.Kind()
			active[kind] = append(active[kind], e)
			if transport, ok := t.cfg.Transports[kind].(Rememberer); ok {
				transport.Remember(t.describe(e))
			}
		}
	}
	t.mu.Unlock()

	var transports errgroup.Group
	for kind, entries := range active {
		transports.Go(func() error { return t.recoverBindings(t.cfg.Transports[kind], entries) })
	}
	return transports.Wait()
}

// resume does all that needs no word from the kernel. The caller holds mu.
func (t *Table) resume(e *entry, reaped bool) {
	if e.Lease.State == wire.StateEnded {
		e.settled.reach()
		t.scheduleForgetting(e)
		return
	}
	t.occupy(e)
	transport, err := t.transport(e.Lease.Resource)
	switch {
	case e.Lease.Fence != nil:
		t.fenced[e] = true
		t.spawn(func() { t.refence(e) })
	case e.Lease.State == wire.StateEnding:
		t.spawn(func() { t.finish(e, func() {}) })
	case e.Lease.State == wire.StateBinding:
		t.end(e, wire.ReasonFailed, "", "the provider restarted during the grant")
	case err != nil:
		t.end(e, wire.ReasonBindingLost, "", err.Error())
	case transport.NodeLocal() && e.Deadline.BootID != t.cfg.Clock.Now().BootID:
		t.end(e, wire.ReasonReboot, "", "the machine rebooted")
	case reaped:
		t.end(e, wire.ReasonExpired, "", "")
	default:
		t.expireIfDue(e, t.cfg.Clock.Now())
	}
}

// refence isolates a fenced resource again, since a reboot undoes what Fence did.
func (t *Table) refence(e *entry) {
	defer e.settled.reach()
	t.isolate(e)
}

// recoverBindings asks a transport about its active leases. Their timers start
// only afterwards, so that no teardown overlaps the rebuilding of its own binding.
func (t *Table) recoverBindings(transport Transport, entries []*entry) error {
	leases := make([]Lease, len(entries))
	for i, e := range entries {
		leases[i] = t.forTransport(e)
	}
	lost, stuck := within(t.ctx, t.cfg.StepTimeout, func(ctx context.Context) (map[wire.LeaseID]error, error) {
		return transport.Recover(ctx, leases), nil
	})

	var waits []func() error
	t.mu.Lock()
	now := t.cfg.Clock.Now()
	for i, e := range entries {
		if err := cmp.Or(stuck, lost[e.Lease.ID]); err != nil {
			t.end(e, wire.ReasonBindingLost, "", err.Error())
			continue
		}
		if leases[i].EarlierBoot {
			e.setDeadline(e.carriedOver(now))
			waits = append(waits, t.save(e.record))
		}
		t.schedule(e, e.cutOffAt())
	}
	t.mu.Unlock()
	for _, wait := range waits {
		if err := wait(); err != nil {
			return fmt.Errorf("store a recovered lease: %w", err)
		}
	}
	return nil
}

// carriedOver returns a deadline of an earlier boot on the clock of this one. The cap
// keeps a wall clock that was set back from adding more than a renewal would.
func (e *entry) carriedOver(now store.Instant) store.Instant {
	return now.Add(min(e.Deadline.Sub(now), e.Lease.Terms.TTL))
}
