package main

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"fabricbios.io/fabricbios/pkg/capability"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A transport gives the same data path under a lease and by hand.
type transport interface {
	request() request
	// attach does the holder's part of a bind.
	attach(context.Context, wire.AllocReply) path
	byHand(context.Context) path
	close(context.Context)
}

type request struct {
	provider control.Peer
	resource wire.ResourceID
	size     uint64
	params   wire.Params
}

type path struct {
	// op is one small I/O, which has reached the resource if it succeeds.
	op func() error
	// load keeps the path busy for loadSpan, and returns its bytes a second.
	load func() float64
	// abort, if there is one, fails an op that the kernel would go on retrying.
	abort func()
	close func()
}

// The times are in milliseconds.
type lifecycle struct {
	Bind   row       `json:"bind"`
	Renew  []float64 `json:"renew"`
	Revoke []float64 `json:"revoke"`
	Stale  []float64 `json:"lastAfterRevocation"`
	CutOff []float64 `json:"expiryCutOff"`
}

// A tenancy is a lease whose path has done its first I/O.
type tenancy struct {
	path
	*holder
	provider control.Peer
	id       wire.LeaseID
	bind     time.Duration
}

func (h *holder) lease(ctx context.Context, t transport, terms wire.Terms) *tenancy {
	r := t.request()
	terms.Size, terms.OnLoss = r.size, wire.OnLossKeep
	pod := wire.Pod{UID: wire.NewLeaseID().String(), Namespace: "default", Name: "bench"} // A revocation bars its pod.
	token := get(capability.Mint(h.issuer, wire.Token{Audience: r.provider.Name, Holder: n1.Name, Resource: r.resource, Pod: pod, Terms: terms}))
	start := time.Now()
	reply := get(control.Call(ctx, h.agent, r.provider, wire.LeaseAlloc, wire.AllocRequest{Token: token, Params: r.params}))
	l := &tenancy{holder: h, provider: r.provider, id: reply.Lease.ID}
	attached, renewed := make(chan struct{}), make(chan struct{})
	go func() {
		for tick := time.Tick(terms.TTL / 3); ; l.renew(ctx) {
			select {
			case <-tick:
			case <-attached:
				close(renewed)
				return
			}
		}
	}()
	l.path = t.attach(ctx, reply)
	await(ctx, l.op)
	l.bind = time.Since(start)
	close(attached)
	<-renewed
	return l
}

func (l *tenancy) renew(ctx context.Context) {
	if get(control.Call(ctx, l.agent, l.provider, wire.LeaseRenew, wire.RenewRequest{Leases: []wire.LeaseID{l.id}})).Results[0].Status != wire.OK {
		panic("a lease was lost")
	}
}

// revoke returns once the teardown is confirmed.
func (l *tenancy) revoke(ctx context.Context) {
	signed := get(capability.Revoke(l.operator, l.provider.Name, l.id, ""))
	if get(control.Call(ctx, l.operates, l.provider, wire.RevokeBroadcast, signed)).State != wire.StateEnded {
		panic("a teardown has failed")
	}
}

func (l *tenancy) ended(ctx context.Context) error {
	return control.Stream(ctx, l.operates, l.provider, wire.LeaseQuery, wire.QueryRequest{Lease: &l.id}, func(page wire.Leases) error {
		if page.Leases[0].State != wire.StateEnded {
			return errors.New("the lease has not ended")
		}
		return nil
	})
}

// lastIO does I/O throughout end and a while longer, closes the path, and returns when an I/O last succeeded.
func (p path) lastIO(end func()) (last time.Time) {
	var over atomic.Bool
	done := make(chan struct{})
	go func() {
		defer close(done)
		for last = time.Now(); !over.Load(); time.Sleep(5 * time.Millisecond) {
			if p.op() == nil {
				last = time.Now()
			}
		}
	}()
	end()
	time.Sleep(300 * time.Millisecond)
	if over.Store(true); p.abort != nil {
		p.abort()
	}
	<-done
	p.close()
	return last
}

func (h *holder) lifecycle(ctx context.Context, t transport) lifecycle {
	const ttl, grace = 2 * time.Second, 500 * time.Millisecond
	r := lifecycle{Bind: row{Measure: "Bind to first I/O", Unit: "ms", Baseline: "by hand"}}
	for range *samples {
		start := time.Now()
		p := t.byHand(ctx)
		await(ctx, p.op)
		byHand := time.Since(start)
		p.close()

		l := h.lease(ctx, t, wire.Terms{TTL: time.Minute})
		r.Bind.add(milliseconds(l.bind), milliseconds(byHand))
		r.Renew = append(r.Renew, milliseconds(timeOf(func() { l.renew(ctx) })))
		last := l.lastIO(func() {
			start = time.Now()
			l.revoke(ctx)
			r.Revoke = append(r.Revoke, milliseconds(time.Since(start)))
		})
		r.Stale = append(r.Stale, milliseconds(last.Sub(start)))

		l = h.lease(ctx, t, wire.Terms{TTL: ttl, Grace: grace})
		expiry := time.Now().Add(ttl)
		l.renew(ctx)
		last = l.lastIO(func() {
			time.Sleep(ttl + 2*grace)
			await(ctx, func() error { return l.ended(ctx) })
		})
		r.CutOff = append(r.CutOff, milliseconds(last.Sub(expiry)))
	}
	return r
}
