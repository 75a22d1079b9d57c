package lease

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

const restrictionBucket = "restrictions"

// restrictions are the operators' cordons and denials, by restrictionKey. They touch no lease that is held.
type restrictions map[string]wire.Restriction

// restrictionKey is unambiguous, since no node's name has a slash and no resource's kind is empty.
func restrictionKey(r wire.Restriction) string { return r.Holder + "/" + string(r.Resource) }

func (t *Table) loadRestrictions() error {
	return t.cfg.Store.Each(restrictionBucket, func(value []byte) error {
		var r wire.Restriction
		err := wire.Unmarshal(value, &r)
		t.restrictions[restrictionKey(r)] = r
		return err
	})
}

// Restrict imposes or lifts a restriction, and returns once that is on disk.
func (t *Table) Restrict(request wire.RestrictRequest, actor string) error {
	r := request.Restriction
	value, err := wire.Marshal(r)
	if err = cmp.Or(r.Validate(), err); err != nil {
		return err
	}
	key, event := restrictionKey(r), audit.Restrict
	t.mu.Lock()
	if t.restrictions[key] = r; request.Lift {
		delete(t.restrictions, key)
		value, event = nil, audit.Lift
	}
	wait := t.cfg.Store.Submit(store.Change{Bucket: restrictionBucket, Key: []byte(key), Value: value})
	t.mu.Unlock()
	t.log(audit.Record{Time: t.cfg.Clock.Now().Wall, Event: event, Actor: actor, Holder: r.Holder, Resource: r.Resource, Detail: r.Note})
	return wait()
}

// Restrictions returns those in force, in a fixed order.
func (t *Table) Restrictions() (all []wire.Restriction) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(t.restrictions)) {
		all = append(all, t.restrictions[key])
	}
	return all
}

// Cordon returns why a resource is cordoned, or nil.
func (t *Table) Cordon(resource wire.ResourceID) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.restrictions.cordonOn(resource)
}

func (all restrictions) cordonOn(resource wire.ResourceID) error {
	for id := string(resource); id != ""; id = id[:max(0, strings.LastIndex(id, "/"))] {
		if r, ok := all[restrictionKey(wire.Restriction{Resource: wire.ResourceID(id)})]; ok {
			return errors.New(withNote(id+" is cordoned", r))
		}
	}
	return nil
}

func withNote(text string, r wire.Restriction) string {
	if r.Note == "" {
		return text
	}
	return text + " (" + r.Note + ")"
}

// Suspend refuses all new leases for a while, or until the table is next opened.
func (t *Table) Suspend(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.resumeAt = new(t.cfg.Clock.Now().Add(d))
}

// checkHolder says why a holder gets nothing new. The caller holds mu.
func (t *Table) checkHolder(holder string) error {
	if r, ok := t.restrictions[restrictionKey(wire.Restriction{Holder: holder})]; ok {
		return wire.Errorf(wire.Barred, "%s", withNote("node "+holder+" is denied", r))
	}
	if t.resumeAt != nil {
		if left := t.resumeAt.Sub(t.cfg.Clock.Now()); left > 0 {
			return wire.Errorf(wire.Exhausted, "provider %s was drained, and grants nothing for another %v", t.cfg.Node, left.Round(time.Second))
		}
	}
	return nil
}
