package lease

import (
	"slices"
	"time"

	"fabricbios.io/fabricbios/internal/ledger"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	leaseBucket = "leases"
	barBucket   = "bars"
)

// A record's slices and pointers are replaced, never written through, so a copy is
// safe to read without the lock.
type record = ledger.Record

type entry struct {
	record

	bound   milestone // the grant has succeeded or failed
	bindErr error
	undone  milestone // the end is settled, or has met a disk that refuses it
	settled milestone // ENDED or the fence is on disk

	// These are the calls that have not returned, even if they were abandoned.
	binding bool
	fencing int

	due      time.Duration // boot time of the next timer
	position int           // in Table.timers, or -1
}

func newEntry(r record) *entry { return &entry{record: r, position: -1} }

func (e *entry) cutOffAt() store.Instant { return e.Deadline.Add(e.Lease.Terms.Grace) }

func (e *entry) setDeadline(deadline store.Instant) {
	e.Deadline, e.Lease.ExpiresAt = deadline, deadline.Wall
}

// errEnded needs no lock, because the reason is fixed once a lease is ENDING.
func (e *entry) errEnded() error {
	return wire.Errorf(wire.LeaseEnded, "%s (%s)", e.Lease.ID, e.Lease.Reason)
}

// A bar keeps a pod from a resource after a revocation.
type bar struct {
	PodUID   string          `tlv:"1"`
	Resource wire.ResourceID `tlv:"2"`
}

// bars covers the set that was asked for too, or a pod would just be given its next member.
func (e *entry) bars() []bar {
	var bars []bar
	for _, pod := range e.Lease.Pods {
		bars = append(bars, bar{pod.UID, e.Lease.Resource}, bar{pod.UID, e.Asked})
	}
	return slices.Compact(bars)
}

func (t *Table) enforce(b bar) {
	if !t.bars[b] {
		t.bars[b] = true
		t.epochs[b.Resource]++
	}
}

// impose enforces bars at once, and submits them. The caller holds mu.
func (t *Table) impose(bars []bar) (wait func() error) {
	var changes []store.Change
	for _, b := range bars {
		t.enforce(b)
		value, err := wire.Marshal(b)
		if err != nil {
			return func() error { return err }
		}
		changes = append(changes, store.Change{Bucket: barBucket, Key: value, Value: value})
	}
	return t.cfg.Store.Submit(changes...)
}

// save submits a record. The caller holds mu.
func (t *Table) save(r record) (wait func() error) {
	_, wait = t.submit(r)
	return wait
}

// submit is save for a caller that has more use for the record's stored form.
func (t *Table) submit(r record) (value []byte, wait func() error) {
	value, err := wire.Marshal(&r)
	if err != nil {
		return nil, func() error { return err }
	}
	return value, t.cfg.Store.Submit(store.Change{Bucket: leaseBucket, Key: r.Key(), Value: value})
}

// event describes something that is happening to a lease now. The caller holds mu.
func (t *Table) event(event audit.Event, e *entry, actor, detail string) audit.Record {
	return audit.Record{
		Time: t.cfg.Clock.Now().Wall, Event: event, Actor: actor, Detail: detail,
		Holder: e.Lease.Holder, Lease: e.Lease.ID, Resource: e.Lease.Resource, Pods: e.Lease.Pods,
	}
}

// find returns a lease on record. The caller holds mu.
func (t *Table) find(id wire.LeaseID) (*entry, error) {
	e, ok := t.entries[id]
	if !ok {
		return nil, wire.Errorf(wire.NotFound, "no lease %s", id)
	}
	return e, nil
}

// findHeld returns a lease of the given holder. The caller holds mu.
func (t *Table) findHeld(holder string, id wire.LeaseID) (*entry, error) {
	e, err := t.find(id)
	if err == nil && e.Lease.Holder != holder {
		return nil, wire.Errorf(wire.NotHolder, "lease %s is not held by %q", id, holder)
	}
	return e, err
}

// findActive returns a lease that its holder may use now. The caller holds mu.
func (t *Table) findActive(holder string, id wire.LeaseID) (*entry, error) {
	return t.findActiveAt(holder, id, t.cfg.Clock.Now())
}

func (t *Table) findActiveAt(holder string, id wire.LeaseID, now store.Instant) (*entry, error) {
	e, err := t.findHeld(holder, id)
	if err != nil {
		return nil, err
	}
	t.expireIfDue(e, now)
	switch {
	case e.Lease.State == wire.StateBinding:
		return nil, wire.Errorf(wire.Unavailable, "lease %s is still binding", id)
	case e.Lease.State > wire.StateActive:
		return nil, e.errEnded()
	}
	return e, nil
}
