package provider_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/fabrictest"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A step is part of a request. A free or a revocation is two, both within the
// request's time: its lease stops being active, and then its resource is vacant.
type step struct {
	verb  string
	lease wire.LeaseID
	pod   string
}

// A register is the specification of one exclusive resource.
type register struct {
	occupant wire.LeaseID
	active   bool
	spent    map[wire.LeaseID]bool
	barred   map[string]bool
}

func with[K comparable](set map[K]bool, key K) map[K]bool {
	more := map[K]bool{key: true}
	maps.Copy(more, set)
	return more
}

// apply returns the statuses that a step may have, and the register after it. A grant
// that is ended before it is answered has still taken the resource.
func (r register) apply(s step) ([]wire.Status, register) {
	mine := r.occupant == s.lease
	switch {
	case s.verb == "alloc" && mine && r.active:
		return []wire.Status{wire.OK, wire.LeaseEnded}, r
	case s.verb == "alloc" && r.spent[s.lease]:
		return []wire.Status{wire.Replayed}, r
	case s.verb == "alloc" && r.barred[s.pod]:
		return []wire.Status{wire.Barred}, r
	case s.verb == "alloc" && r.occupant != wire.LeaseID{}:
		return []wire.Status{wire.Held}, r
	case s.verb == "alloc":
		r.occupant, r.active, r.spent = s.lease, true, with(r.spent, s.lease)
		return []wire.Status{wire.OK, wire.LeaseEnded}, r
	}
	return r.applyToLease(s, mine)
}

func (r register) applyToLease(s step, mine bool) ([]wire.Status, register) {
	switch {
	case !r.spent[s.lease]:
		return []wire.Status{wire.NotFound}, r
	case s.verb == "renew" && (!mine || !r.active):
		return []wire.Status{wire.LeaseEnded}, r
	case s.verb == "vacate" && mine && r.active:
		return nil, r
	case s.verb == "vacate" && mine:
		r.occupant = wire.LeaseID{}
	case s.verb == "revoke":
		r.barred, r.active = with(r.barred, s.pod), r.active && !mine
	case s.verb == "free":
		r.active = r.active && !mine
	}
	return []wire.Status{wire.OK}, r
}

var model = porcupine.Model{
	Init: func() any { return register{} },
	Step: func(state, input, output any) (bool, any) {
		r, _ := state.(register)
		s, _ := input.(step)
		status, _ := output.(wire.Status)
		allowed, next := r.apply(s)
		return slices.Contains(allowed, status), next
	},
	Equal: func(a, b any) bool {
		x, _ := a.(register)
		y, _ := b.(register)
		return x.occupant == y.occupant && x.active == y.active && maps.Equal(x.spent, y.spent) && maps.Equal(x.barred, y.barred)
	},
}

type history struct {
	start time.Time
	mu    sync.Mutex
	ops   []porcupine.Operation
	// latest is the last lease that anybody asked for, which is what the operator revokes.
	latest step
}

func (h *history) record(verb string, s step, request func() error) (succeeded bool) {
	called := time.Since(h.start)
	status := wire.StatusOf(request())
	op := porcupine.Operation{Call: int64(called), Return: int64(time.Since(h.start)), Input: step{verb, s.lease, s.pod}, Output: status}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ops = append(h.ops, op); status == wire.OK && (verb == "free" || verb == "revoke") {
		op.Input = step{"vacate", s.lease, s.pod}
		h.ops = append(h.ops, op)
	}
	return status == wire.OK
}

func (h *history) hold(s scene, name string, agent fabrictest.Member, round int) {
	pod := fmt.Sprint(name, "/", round/4)
	id, request := s.token(s.controller, func(t *wire.Token) { t.Holder, t.Resource, t.Pod.UID = name, fabrictest.Volume, pod })
	own := step{lease: id, pod: pod}
	alloc := func() error { return call(s, agent, wire.LeaseAlloc, request) }
	if !h.record("alloc", own, func() error {
		h.mu.Lock()
		h.latest = own
		h.mu.Unlock()
		return alloc()
	}) {
		return
	}
	for range rand.N(4) {
		h.record("renew", own, func() error {
			reply, err := control.Call(s.t.Context(), agent.Client, s.p.Peer, wire.LeaseRenew, wire.RenewRequest{Leases: []wire.LeaseID{id}})
			if err != nil || reply.Results[0].Status == wire.OK {
				return err
			}
			return reply.Results[0].Status
		})
	}
	h.record("free", own, func() error { return call(s, agent, wire.LeaseFree, wire.FreeRequest{Lease: id}) })
	h.record("alloc", own, alloc)
}

func TestConcurrentClientsSeeOneHolderAtATime(t *testing.T) {
	s, h := newScene(t), &history{start: time.Now()}
	var clients sync.WaitGroup
	for i := range 4 {
		name := fmt.Sprint("agent", i)
		agent := s.Member(t, identity.Agent, name)
		clients.Go(func() {
			for round := range 100 {
				h.hold(s, name, agent, round)
			}
		})
	}
	clients.Go(func() {
		for range 200 {
			h.mu.Lock()
			target := h.latest
			if i := len(h.ops) - 1 - rand.N(8); i >= 0 && rand.N(2) == 0 {
				target, _ = h.ops[i].Input.(step)
			}
			h.mu.Unlock()
			signed := s.revocation(s.operator, "p", target.lease)
			h.record("revoke", target, func() error { return call(s, s.operator, wire.RevokeBroadcast, signed) })
		}
	})
	clients.Wait()

	seen := map[any]int{}
	for _, op := range h.ops {
		seen[op.Output]++
	}
	t.Log(seen)
	check.Equal(t, min(seen[wire.OK], seen[wire.Held], seen[wire.Replayed]) > 0, true)
	if !porcupine.CheckOperations(model, h.ops) {
		t.Fatalf("the history is not linearizable: %v", h.ops)
	}
}
