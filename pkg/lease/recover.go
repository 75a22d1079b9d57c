package lease

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"fabricbios.io/fabricbios/pkg/wire"
)

// load reads the store. It runs before anything else can reach the table.
func (t *Table) load() error {
	renewed := t.cfg.Deadlines.All()
	err := t.cfg.Store.Each(leaseBucket, func(value []byte) error {
		var r record
		if err := wire.Unmarshal(value, &r); err != nil {
			return err
		}
		e := newEntry(r)
		close(e.bound)
		// A slot of another boot than the record's predates the last recovery.
		if d, ok := renewed[r.Lease.ID]; ok && d.BootID == r.Deadline.BootID && d.Sub(r.Deadline) > 0 {
			e.setDeadline(d)
		}
		t.entries[r.Lease.ID] = e
		return nil
	})
	if err != nil {
		return err
	}
	for id := range renewed {
		if e, ok := t.entries[id]; !ok || e.Lease.State == wire.StateEnded {
			t.clearDeadline(id)
		}
	}
	return t.cfg.Store.Each(barBucket, func(value []byte) error {
		var b bar
		err := wire.Unmarshal(value, &b)
		t.enforce(b)
		return err
	})
}

// recover resumes each stored lease where it stopped.
func (t *Table) recover() error {
	active := map[wire.Kind][]*entry{}
	t.mu.Lock()
	for _, e := range t.entries {
		if t.resume(e); e.Lease.State == wire.StateActive {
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
func (t *Table) resume(e *entry) {
	if e.Lease.State == wire.StateEnded {
		close(e.settled)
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
	default:
		t.expireIfDue(e)
	}
}

// refence isolates a fenced resource again, since a reboot undoes what Fence did.
func (t *Table) refence(e *entry) {
	defer close(e.settled)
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
			// The cap keeps a wall clock that was set back from adding more than a renewal would.
			e.setDeadline(now.Add(min(e.Deadline.Sub(now), e.Lease.Terms.TTL)))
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
