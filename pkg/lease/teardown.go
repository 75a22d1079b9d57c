package lease

import (
	"context"
	"sync"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	storeRetry = time.Second
	maxCause   = 1024
)

// finish takes an ENDING lease to ENDED, or fences it. logStart runs beside the
// teardown, because a cut-off does not wait for the audit log's disk either.
func (t *Table) finish(e *entry, logStart func()) {
	var started sync.WaitGroup
	started.Go(logStart)
	defer started.Wait()

	err, reaped := t.teardown(e), false
	if err == nil && t.insist(e, func() (err error) { reaped, err = t.withdraw(e); return err }) && reaped {
		err = t.teardown(e) // The reaper may have been at work after the first.
	}
	if t.ctx.Err() != nil {
		return // The next Open resumes from the store.
	}
	outcome, commit := audit.Teardown, t.markEnded
	var detail string
	if reaped {
		detail = "the reaper had cut it off"
	}
	if err != nil {
		outcome, commit, detail = audit.Fence, t.saveFence, t.fence(e, err)
	}
	t.mu.Lock()
	done := t.event(outcome, e, "", detail)
	t.mu.Unlock()

	if !t.insist(e, func() error { return commit(e) }) {
		return
	}
	started.Wait()
	t.log(done)
	e.settled.reach()
	e.undone.reach()
}

// insist repeats a write that a lease's end needs, and reports false if the table closes first.
func (t *Table) insist(e *entry, write func() error) bool {
	for err := write(); err != nil; err = write() {
		t.cfg.Log.Error("cannot store the end of a lease; its resource stays held", "lease", e.Lease.ID, "err", err)
		e.undone.reach()
		if !pace.Sleep(t.ctx, storeRetry) {
			return false
		}
	}
	return true
}

func (t *Table) teardown(e *entry) error {
	if !e.Prepared { // Fixed once the lease is ENDING.
		return nil
	}
	transport, err := t.transport(e.Lease.Resource)
	if err != nil {
		return err
	}
	slots := t.teardowns[e.Lease.Resource.Kind()]
	slots <- struct{}{}
	defer func() { <-slots }()
	_, err = call(t, e, func(ctx context.Context, l Lease) (struct{}, error) {
		return struct{}{}, transport.Teardown(ctx, l)
	})
	return err
}

// markEnded frees the resource of a lease whose teardown was verified. The
// resource is held until the disk has that, so a crash cannot revive this lease
// beside its successor.
func (t *Table) markEnded(e *entry) error {
	t.mu.Lock()
	ended := e.record
	ended.Lease.State, ended.Lease.Fence = wire.StateEnded, nil
	ended.Intent, ended.Binding = nil, wire.Binding{}
	wait := t.save(ended)
	t.mu.Unlock()
	if err := wait(); err != nil {
		return err
	}
	t.clearDeadline(e.Lease.ID)

	t.mu.Lock()
	defer t.mu.Unlock()
	e.Lease.State, e.Lease.Fence, e.Intent, e.Binding = wire.StateEnded, nil, nil, wire.Binding{}
	delete(t.fenced, e)
	t.vacate(e)
	t.scheduleForgetting(e)
	t.notify(e)
	return nil
}

// fence closes the resource to new leases at once, has the transport isolate it,
// and describes the outcome.
func (t *Table) fence(e *entry, cause error) string {
	fence := t.newFence(e.Lease.Resource, cause)
	t.mu.Lock()
	e.Lease.Fence, t.fenced[e] = &fence, true
	t.mu.Unlock()

	cutOff := t.isolate(e)
	t.cfg.Log.Error("teardown failed; resource fenced", "lease", e.Lease.ID, "resource", fence.Resource, "cutOff", cutOff, "err", cause)
	if cutOff {
		return "cut-off confirmed; " + fence.Cause
	}
	return "cut-off NOT confirmed; " + fence.Cause
}

// isolate confirms no cut-off beside a Bind that is stuck, which may yet give access.
func (t *Table) isolate(e *entry) (cutOff bool) {
	t.mu.Lock()
	binding := e.binding
	e.fencing++
	t.mu.Unlock()
	isolation, err := within(t.ctx, t.cfg.StepTimeout, func(ctx context.Context) (Isolation, error) {
		defer func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			e.fencing--
		}()
		transport, err := t.transport(e.Lease.Resource)
		if err != nil {
			return Isolation{}, err
		}
		return transport.Fence(ctx, t.forTransport(e)), nil
	})
	if err != nil {
		t.cfg.Log.Error("cannot isolate a fenced resource", "lease", e.Lease.ID, "err", err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	fence := *e.Lease.Fence
	if fence.CutOff = isolation.CutOff && !binding; isolation.WholeKind {
		fence.Resource = e.Lease.Resource.Kind().Resource()
	}
	e.Lease.Fence = &fence
	t.notify(e)
	return fence.CutOff
}

func (t *Table) saveFence(e *entry) error {
	<-e.bound.reached()
	t.mu.Lock()
	return t.saveAndPublish(e)
}
