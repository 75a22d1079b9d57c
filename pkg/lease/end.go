package lease

import (
	"context"
	"errors"

	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Free ends a lease for its holder, and returns once it has ENDED or its resource
// is fenced. If the holder reports the lease lost, it ends as expired.
func (t *Table) Free(ctx context.Context, holder string, id wire.LeaseID, lost bool) error {
	t.mu.Lock()
	e, err := t.findHeld(holder, id)
	switch {
	case err != nil:
	case lost:
		t.end(e, wire.ReasonExpired, "", "the holder gave it up for lost")
	default:
		t.end(e, wire.ReasonFreed, "", "")
	}
	t.mu.Unlock()
	if err != nil {
		return err
	}
	return t.await(ctx, e.settled.reached())
}

// Spend makes sure that a verified token grants nothing from now on, even if the
// request that carries it has yet to arrive.
func (t *Table) Spend(ctx context.Context, token wire.Token) error {
	t.mu.Lock()
	if _, ok := t.entries[token.ID]; ok {
		t.mu.Unlock()
		return t.Free(ctx, token.Holder, token.ID, false)
	}
	if err := t.checkRecords(token.Holder); err != nil {
		t.mu.Unlock()
		return err
	}
	e := t.enter(token, wire.Resource{ID: token.Resource}, wire.StateEnded)
	e.Lease.Reason, e.Lease.EndedAt = wire.ReasonFailed, e.Lease.GrantedAt
	t.spawn(func() {
		if t.insist(e, func() error { return t.saveSpent(e) }) {
			e.settled.reach()
		}
	})
	t.mu.Unlock()
	return t.await(ctx, e.settled.reached())
}

func (t *Table) saveSpent(e *entry) error {
	t.mu.Lock()
	wait := t.save(e.record)
	t.mu.Unlock()
	if err := wait(); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.scheduleForgetting(e)
	return nil
}

// Revoke ends a lease and bars its pods from the resource, even if the lease had
// ended already. It returns once that is on disk and the lease has ENDED or its
// resource is fenced.
func (t *Table) Revoke(ctx context.Context, id wire.LeaseID, actor, note string) (wire.Lease, error) {
	t.mu.Lock()
	e, err := t.find(id)
	if err != nil {
		t.mu.Unlock()
		return wire.Lease{}, err
	}
	wait := t.impose(e.bars())
	late := e.Lease.State > wire.StateActive && e.Lease.Reason != wire.ReasonRevoked
	revoked := t.event(audit.Revoke, e, actor, note)
	t.end(e, wire.ReasonRevoked, actor, note)
	t.mu.Unlock()

	if late {
		t.log(revoked)
	}
	if err := t.await(ctx, e.settled.reached()); err != nil {
		return wire.Lease{}, err
	}
	if err := wait(); err != nil {
		return wire.Lease{}, err
	}
	return t.Lease(id)
}

// Evict bars a pod from an unshared resource, and revokes the lease that its holder
// has on it, if any. Success means that the holder has no access, and that no token
// gets the pod any.
func (t *Table) Evict(ctx context.Context, resource wire.ResourceID, holder string, pod wire.Pod, actor, note string) error {
	t.mu.Lock()
	wait := t.impose([]bar{{pod.UID, resource}})
	e := t.usage[resource].latest
	held := e != nil && e.Lease.Holder == holder
	t.mu.Unlock()
	if !held {
		return wait()
	}
	l, err := t.Revoke(ctx, e.Lease.ID, actor, note)
	if err == nil && l.Fence != nil {
		err = wire.Errorf(wire.Fenced, "the teardown of lease %s failed: %s", l.ID, l.Fence.Cause)
	}
	return errors.Join(err, wait())
}

// end moves a lease to ENDING, which is one-way, and starts its teardown. The
// caller holds mu.
func (t *Table) end(e *entry, reason wire.Reason, actor, detail string) {
	if e.Lease.State > wire.StateActive {
		return
	}
	e.Lease.State, e.Lease.Reason, e.Lease.EndedAt = wire.StateEnding, reason, t.cfg.Clock.Now().Wall
	t.unschedule(e)
	t.notify(e)
	// Nothing waits for this write: the cut-off must not, and the write that confirms it replaces it.
	t.save(e.record)
	began := t.event(endingEvent(reason), e, actor, detail)
	t.spawn(func() { t.finish(e, func() { t.log(began) }) })
}

func endingEvent(reason wire.Reason) audit.Event {
	switch reason {
	case wire.ReasonFreed:
		return audit.Free
	case wire.ReasonRevoked:
		return audit.Revoke
	case wire.ReasonExpired:
		return audit.Expire
	default:
		return audit.Abort
	}
}
