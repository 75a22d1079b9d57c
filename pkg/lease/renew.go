package lease

import (
	"cmp"
	"errors"

	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Renew moves the deadline of each of a holder's leases to one TTL from now.
//
// A deadline moves only once the file has it, and only if that is before the old cut-off.
// So the reaper, which goes by the file, never cuts off a lease that was renewed.
func (t *Table) Renew(holder string, ids []wire.LeaseID) []wire.Renewal {
	results := make([]wire.Renewal, len(ids))
	active, deadlines := make([]wire.LeaseID, 0, len(ids)), make([]store.Instant, 0, len(ids))
	t.mu.Lock()
	asked := t.cfg.Clock.Now()
	for i, id := range ids {
		var e *entry
		if e, results[i] = t.renewable(holder, id, asked); e != nil {
			active, deadlines = append(active, id), append(deadlines, asked.Add(e.Lease.Terms.TTL))
		}
	}
	t.mu.Unlock()

	errs := t.setDeadlines(active, deadlines)
	if err := cmp.Or(errs...); err != nil {
		t.cfg.Log.Error("cannot record a renewal", "holder", holder, "err", err)
	}

	renewed, ended := make([]wire.LeaseID, 0, len(active)), []wire.LeaseID(nil)
	t.mu.Lock()
	now := t.cfg.Clock.Now()
	for i, id := range ids {
		if results[i].Status != wire.OK {
			continue
		}
		deadline, err := deadlines[0], errs[0]
		deadlines, errs = deadlines[1:], errs[1:]
		if results[i] = t.prolong(holder, id, deadline, err, now); results[i].Status == wire.OK {
			renewed = append(renewed, id)
		} else if e := t.entries[id]; e == nil || e.Lease.State == wire.StateEnded {
			ended = append(ended, id) // Its slot may have been cleared before the write.
		}
	}
	t.mu.Unlock()

	for _, id := range ended {
		t.clearDeadline(id)
	}
	if len(renewed) > 0 {
		t.log(audit.Record{Time: asked.Wall, Event: audit.Renew, Holder: holder, Leases: renewed})
	}
	return results
}

// renewable returns a lease that is active, or else why it is not. The caller holds mu.
func (t *Table) renewable(holder string, id wire.LeaseID, now store.Instant) (*entry, wire.Renewal) {
	e, err := t.findActiveAt(holder, id, now)
	switch {
	case err == nil:
		return e, wire.Renewal{}
	case errors.Is(err, wire.LeaseEnded):
		return nil, wire.Renewal{Status: wire.LeaseEnded, Reason: t.entries[id].Lease.Reason}
	default:
		return nil, wire.Renewal{Status: wire.StatusOf(err)}
	}
}

// prolong completes a renewal after its write. The caller holds mu.
func (t *Table) prolong(holder string, id wire.LeaseID, deadline store.Instant, unwritten error, now store.Instant) wire.Renewal {
	e, result := t.renewable(holder, id, now)
	switch {
	case e == nil:
	case unwritten != nil:
		result.Status = wire.Unavailable
	case deadline.Sub(e.Deadline) > 0:
		e.setDeadline(deadline) // Its timer stays early, and is moved when it fires.
	}
	return result
}

func (t *Table) setDeadlines(ids []wire.LeaseID, deadlines []store.Instant) []error {
	if file, ok := t.cfg.Deadlines.(*store.Deadlines); ok {
		return file.SetEach(ids, deadlines)
	}
	errs := make([]error, len(ids))
	for i, id := range ids {
		errs[i] = t.cfg.Deadlines.Set(id, deadlines[i])
	}
	return errs
}

func (t *Table) clearDeadline(id wire.LeaseID) {
	if err := t.cfg.Deadlines.Clear(id); err != nil {
		t.cfg.Log.Warn("cannot clear the deadline of an ended lease", "lease", id, "err", err)
	}
}
