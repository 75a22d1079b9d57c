package lease

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"

	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

// load reads the store, and adds what the ledger or the kernel has beyond it. It runs
// before anything else can reach the table.
func (t *Table) load() error {
	published, err := t.published()
	if err != nil {
		return err
	}
	renewed, unpublished := t.cfg.Deadlines.All(), []*entry{}
	err = t.cfg.Store.Each(leaseBucket, func(value []byte) error {
		var r record
		if err := wire.Unmarshal(value, &r); err != nil {
			return err
		}
		e := t.reenter(r)
		if r.Deadline.BootID != t.cfg.Clock.Now().BootID || !bytes.Equal(value, published[r.Lease.ID]) {
			unpublished = append(unpublished, e)
		}
		e.setDeadline(r.Renewed(renewed[r.Lease.ID]))
		if r.Lease.State != wire.StateEnded {
			delete(published, r.Lease.ID)
		}
		return nil
	})
	if err != nil {
		return err
	}
	empty := len(t.entries) == 0
	t.adoptPublished(published)
	for kind := range t.cfg.Transports {
		adopted, err := t.adoptBindings(kind)
		if unpublished = append(unpublished, adopted...); err != nil && empty {
			return fmt.Errorf("no lease is on record, and the kernel does not say whether it has bindings of kind %q: %w", kind, err)
		} else if err != nil {
			t.cfg.Log.Error("cannot look for bindings that have no lease", "kind", kind, "err", err)
		}
	}
	for _, e := range unpublished {
		if err := t.republish(e); err != nil {
			return err
		}
	}
	maps.DeleteFunc(renewed, func(id wire.LeaseID, _ store.Instant) bool {
		return t.entries[id] != nil && t.entries[id].Lease.State != wire.StateEnded
	})
	for _, id := range inOrder(renewed) {
		t.clearDeadline(id)
	}
	return nil
}

// inOrder makes one start on a given state like any other.
func inOrder[V any](m map[wire.LeaseID]V) []wire.LeaseID {
	return slices.SortedFunc(maps.Keys(m), func(a, b wire.LeaseID) int { return bytes.Compare(a[:], b[:]) })
}

func (t *Table) reenter(r record) *entry {
	e := newEntry(r)
	e.bound.reach()
	t.add(e)
	return e
}

func (t *Table) loadBars() error {
	return t.cfg.Store.Each(barBucket, func(value []byte) error {
		var b bar
		err := wire.Unmarshal(value, &b)
		t.enforce(b)
		return err
	})
}

// adoptPublished takes on the leases that only the ledger has. A reboot has undone those of an earlier boot.
func (t *Table) adoptPublished(published map[wire.LeaseID][]byte) {
	for _, id := range inOrder(published) {
		var r record
		if t.entries[id] == nil && wire.Unmarshal(published[id], &r) == nil && r.Deadline.BootID == t.cfg.Clock.Now().BootID {
			t.adopt(r)
		} else if err := t.cfg.Ledger.Set(id, nil); err != nil {
			t.cfg.Log.Warn("cannot clear the ledger of an earlier boot", "lease", id, "err", err)
		}
	}
}

// adoptBindings takes on the leases that only the kernel has.
func (t *Table) adoptBindings(kind wire.Kind) (adopted []*entry, _ error) {
	lister, ok := t.cfg.Transports[kind].(Lister)
	if !ok {
		return nil, nil
	}
	found, err := within(context.Background(), t.cfg.StepTimeout, lister.Bindings)
	for _, l := range found {
		if _, known := t.entries[l.ID]; !known {
			now := t.cfg.Clock.Now()
			adopted = append(adopted, t.adopt(record{
				Lease: wire.Lease{ID: l.ID, Resource: l.Resource, GrantedAt: now.Wall, ExpiresAt: now.Wall},
				Asked: l.Resource, Deadline: now, Prepared: true, Intent: l.Intent,
			}))
		}
	}
	return adopted, err
}

// adopt enters a lease that the store has lost, as ENDING: it may have been revoked.
func (t *Table) adopt(r record) *entry {
	if r.Lease.State < wire.StateEnding {
		r.Lease.State, r.Lease.Reason, r.Lease.EndedAt = wire.StateEnding, wire.ReasonBindingLost, t.cfg.Clock.Now().Wall
	}
	e := t.reenter(r)
	t.save(r)
	t.cfg.Log.Error("the store does not account for a lease in the kernel; ending it", "lease", r.Lease.ID, "resource", r.Lease.Resource)
	t.log(t.event(audit.Abort, e, "", "the store had lost it"))
	return e
}
