package lease

import (
	"context"
	"fmt"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A Ledger is what the table shares with the reaper, which cuts off overdue leases
// while the table cannot. A lease is in it whenever it may be bound.
type Ledger interface {
	All() (map[wire.LeaseID][]byte, error)
	// Set records a lease, or with nil removes it.
	Set(wire.LeaseID, []byte) error
	// Claims lists the leases that the reaper has found overdue.
	Claims() ([]wire.LeaseID, error)
	// Settle waits until the reaper cannot touch a lease that was removed, and reports whether it may have.
	Settle(context.Context, wire.LeaseID) (claimed bool, _ error)
}

const claimInterval = time.Second

func (t *Table) published() (map[wire.LeaseID][]byte, error) {
	if t.cfg.Ledger == nil {
		return nil, nil
	}
	return t.cfg.Ledger.All()
}

// saveAndPublish syncs an entry and then puts it in the ledger. The caller holds mu, which this releases.
func (t *Table) saveAndPublish(e *entry) error {
	r := e.record
	value, wait := t.submit(r)
	t.mu.Unlock()
	if err := wait(); err != nil {
		return err
	}
	return t.publishAs(&r, value)
}

func (t *Table) publish(r record) error {
	value, err := wire.Marshal(&r)
	if err != nil {
		return err
	}
	return t.publishAs(&r, value)
}

func (t *Table) publishAs(r *record, value []byte) error {
	if t.cfg.Ledger == nil || !r.Prepared {
		return nil
	}
	if err := t.cfg.Ledger.Set(r.Lease.ID, value); err != nil {
		return fmt.Errorf("write the reaper's ledger: %w", err)
	}
	return nil
}

// republish brings the ledger up to the store at a start. An export of an earlier
// boot is about to be rebuilt, so it must go in, with a deadline of this one.
func (t *Table) republish(e *entry) error {
	r, now := e.record, t.cfg.Clock.Now()
	if r.Lease.State == wire.StateEnded {
		return nil
	}
	if transport, err := t.transport(r.Lease.Resource); err == nil && !transport.NodeLocal() && r.Deadline.BootID != now.BootID {
		r.Deadline = e.carriedOver(now)
		return t.publish(r)
	}
	if err := t.publish(r); err != nil {
		t.cfg.Log.Error("the reaper may not know of a lease", "lease", r.Lease.ID, "err", err)
	}
	return nil
}

// withdraw takes a lease that was torn down out of the reaper's reach.
func (t *Table) withdraw(e *entry) (reaped bool, _ error) {
	if t.cfg.Ledger == nil {
		return false, nil
	}
	<-e.bound.reached() // Until then, its grant may put it back.
	if err := t.cfg.Ledger.Set(e.Lease.ID, nil); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(t.ctx, t.cfg.StepTimeout)
	defer cancel()
	return t.cfg.Ledger.Settle(ctx, e.Lease.ID)
}

func (t *Table) claims() []wire.LeaseID {
	if t.cfg.Ledger == nil {
		return nil
	}
	ids, err := t.cfg.Ledger.Claims()
	if err != nil {
		t.cfg.Log.Error("cannot tell what the reaper has cut off", "err", err)
	}
	return ids
}

// followReaper ends what the reaper has cut off and the clock alone would not end,
// such as a grant that was frozen halfway.
func (t *Table) followReaper() {
	for pace.Sleep(t.ctx, claimInterval) {
		for _, id := range t.claims() {
			t.mu.Lock()
			if e, ok := t.entries[id]; ok {
				t.end(e, wire.ReasonExpired, "", "")
			}
			t.mu.Unlock()
		}
	}
}
