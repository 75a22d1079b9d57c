package lease

import (
	"cmp"
	"context"
	"slices"

	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

// maxPods bounds the pods that share one lease, so that its record fits in a TLV.
const maxPods = 64

// Renew moves the deadline of each of a holder's leases to one TTL from now.
func (t *Table) Renew(holder string, ids []wire.LeaseID) []wire.Renewal {
	results := make([]wire.Renewal, len(ids))
	renewed := audit.Record{Time: t.cfg.Clock.Now().Wall, Event: audit.Renew, Holder: holder}
	for i, id := range ids {
		if results[i] = t.renew(holder, id); results[i].Status == wire.OK {
			renewed.Leases = append(renewed.Leases, id)
		}
	}
	if len(renewed.Leases) > 0 {
		t.log(renewed)
	}
	return results
}

func (t *Table) renew(holder string, id wire.LeaseID) wire.Renewal {
	var deadline store.Instant
	result := t.ifActive(holder, id, func(e *entry) {
		deadline = t.cfg.Clock.Now().Add(e.Lease.Terms.TTL)
		e.setDeadline(deadline)
		t.schedule(e, e.cutOffAt())
	})
	if result.Status != wire.OK {
		return result
	}
	if err := t.cfg.Deadlines.Set(id, deadline); err != nil {
		t.cfg.Log.Error("cannot record a renewal", "lease", id, "err", err)
		return wire.Renewal{Status: wire.Unavailable}
	}
	// The lease may have begun to end during the write, and then must not be reported renewed.
	if result = t.ifActive(holder, id, func(*entry) {}); result.Status != wire.OK {
		t.clearDeadline(id)
	}
	return result
}

func (t *Table) ifActive(holder string, id wire.LeaseID, fn func(*entry)) wire.Renewal {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, err := t.findActive(holder, id)
	result := wire.Renewal{Status: wire.StatusOf(err)}
	if err == nil {
		fn(e)
	} else if result.Status == wire.LeaseEnded {
		result.Reason = t.entries[id].Lease.Reason
	}
	return result
}

func (t *Table) clearDeadline(id wire.LeaseID) {
	if err := t.cfg.Deadlines.Clear(id); err != nil {
		t.cfg.Log.Warn("cannot clear the deadline of an ended lease", "lease", id, "err", err)
	}
}

// Active returns a lease if the holder may use it now.
func (t *Table) Active(holder string, id wire.LeaseID) (wire.Lease, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, err := t.findActive(holder, id)
	if err != nil {
		return wire.Lease{}, err
	}
	return e.Lease, nil
}

// Connect completes the binding of an active lease with the holder's queue pair.
func (t *Table) Connect(holder string, id wire.LeaseID, peer wire.QueuePair) error {
	t.mu.Lock()
	e, err := t.findActive(holder, id)
	t.mu.Unlock()
	if err != nil {
		return err
	}
	connector, ok := t.cfg.Transports[e.Lease.Resource.Kind()].(Connector)
	if !ok {
		return wire.Errorf(wire.Invalid, "%s has no queue pair", e.Lease.Resource)
	}
	_, err = call(t, e, func(ctx context.Context, l Lease) (struct{}, error) {
		if !t.inState(e, wire.StateActive) {
			return struct{}{}, e.errEnded()
		}
		return struct{}{}, connector.Connect(ctx, l, peer)
	})
	return err
}

// Join adds the pod of a verified token to a lease on the token's resource, so
// that a revocation bars that pod too.
func (t *Table) Join(id wire.LeaseID, token wire.Token) error {
	var joined audit.Record
	err := t.changePods(token.Holder, id, func(e *entry) error {
		if token.Resource != e.Lease.Resource {
			return wire.Errorf(wire.Invalid, "the token is for %s and the lease is on %s", token.Resource, e.Lease.Resource)
		}
		if err := cmp.Or(t.checkHolder(token.Holder), t.checkBar(token.Pod, token.Resource)); err != nil {
			return err
		}
		pods := append(without(e.Lease.Pods, token.Pod.UID), token.Pod)
		if len(pods) > maxPods {
			return wire.Errorf(wire.Exhausted, "a lease serves at most %d pods", maxPods)
		}
		e.Lease.Pods = pods
		joined = t.event(audit.Join, e, "", token.Pod.String())
		return nil
	})
	if err != nil {
		return err
	}
	return t.cfg.Audit.Write(joined)
}

// Leave takes a pod off a lease. The last pod stays, for the record.
func (t *Table) Leave(holder string, id wire.LeaseID, podUID string) error {
	return t.changePods(holder, id, func(e *entry) error {
		if rest := without(e.Lease.Pods, podUID); len(rest) > 0 {
			e.Lease.Pods = rest
		}
		return nil
	})
}

func (t *Table) changePods(holder string, id wire.LeaseID, change func(*entry) error) error {
	t.mu.Lock()
	e, err := t.findActive(holder, id)
	if err == nil {
		err = change(e)
	}
	if err != nil {
		t.mu.Unlock()
		return err
	}
	t.notify(e)
	wait := t.save(e.record)
	t.mu.Unlock()
	return wait()
}

func without(pods []wire.Pod, uid string) []wire.Pod {
	return slices.DeleteFunc(slices.Clone(pods), func(p wire.Pod) bool { return p.UID == uid })
}
