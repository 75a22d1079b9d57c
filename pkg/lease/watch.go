package lease

import (
	"context"
	"slices"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Lease returns one lease on record, ended or not.
func (t *Table) Lease(id wire.LeaseID) (wire.Lease, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, err := t.find(id)
	if err != nil {
		return wire.Lease{}, err
	}
	return e.Lease, nil
}

// Leases returns the leases that have not ENDED, oldest first.
func (t *Table) Leases() []wire.Lease {
	var leases []wire.Lease
	t.mu.Lock()
	for _, e := range t.entries {
		if e.Lease.State != wire.StateEnded {
			leases = append(leases, e.Lease)
		}
	}
	t.mu.Unlock()
	return byAge(leases)
}

func byAge(leases []wire.Lease) []wire.Lease {
	slices.SortFunc(leases, func(a, b wire.Lease) int { return a.GrantedAt.Compare(b.GrantedAt) })
	return leases
}

// A watcher is told which leases changed rather than each change, so a slow one
// holds nobody up and its backlog is bounded.
type watcher struct {
	holder  string
	changed map[wire.LeaseID]bool
	wake    pace.Wakeup
}

func (w *watcher) mark(e *entry) {
	if w.holder == "" || w.holder == e.Lease.Holder {
		w.changed[e.Lease.ID] = true
		w.wake.Ring()
	}
}

// notify tells the watchers of a change other than a renewal. The caller holds mu.
func (t *Table) notify(e *entry) {
	for w := range t.watchers {
		w.mark(e)
	}
}

// Watch calls fn with every lease on record and then with leases as they change,
// until fn fails or ctx ends. An empty holder watches those of every holder.
func (t *Table) Watch(ctx context.Context, holder string, fn func([]wire.Lease) error) error {
	w := &watcher{holder: holder, changed: map[wire.LeaseID]bool{}, wake: pace.NewWakeup()}
	t.mu.Lock()
	t.watchers[w] = true
	for _, e := range t.entries {
		w.mark(e)
	}
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.watchers, w)
	}()

	for first := true; ; first = false {
		if leases := t.collect(w); first || len(leases) > 0 {
			if err := fn(leases); err != nil {
				return err
			}
		}
		if err := t.await(ctx, w.wake); err != nil {
			return err
		}
	}
}

func (t *Table) collect(w *watcher) []wire.Lease {
	var leases []wire.Lease
	t.mu.Lock()
	for id := range w.changed {
		if e, ok := t.entries[id]; ok {
			leases = append(leases, e.Lease)
		}
	}
	w.changed = map[wire.LeaseID]bool{}
	t.mu.Unlock()
	return byAge(leases)
}
