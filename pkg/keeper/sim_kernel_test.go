package keeper

import (
	"context"
	"encoding/hex"
	"errors"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/ledger"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// capacity is how many leases each resource takes.
var capacity = map[wire.ResourceID]uint64{"volume/a": 1, "volume/b": 1, "rdma/a": 2, "vf/a": 1}

// facts are what the model knows of a lease, apart from what the table says.
type facts struct {
	wire.Token
	// keeper is the one that asked for it.
	keeper  *Keeper
	arrived time.Time

	binds int
	// bound lasts from a bind to a teardown that succeeded. access may end before that.
	bound, access bool
	audited       bool
	// Access must last until promised, unless its end is excused. Its teardown must be under way by latest.
	promised, latest time.Time
	excused          bool
	// endingIn is the process that began its teardown.
	endingIn *process
	// cutOff says that somebody was told that access had ended.
	cutOff bool
	// forgotten says that the provider has lost its store since the token was minted.
	forgotten bool
}

func (f *facts) mayLastUntil(t time.Time) {
	if t.After(f.latest) {
		f.latest = t
	}
}

type barKey struct {
	pod      string
	resource wire.ResourceID
}

func short(id wire.LeaseID) string { return hex.EncodeToString(id[:4]) }

// A kernel is the transports of one process. It checks the rules at the moment that they matter.
type kernel struct {
	*process
	local bool
}

func (k kernel) NodeLocal() bool                   { return k.local }
func (kernel) Inventory() ([]wire.Resource, error) { return nil, nil }

func (kernel) Resolve(id wire.ResourceID) ([]wire.Resource, error) {
	return []wire.Resource{{ID: id, Shared: capacity[id] > 1, Capacity: capacity[id]}}, nil
}

func (k kernel) Prepare(_ context.Context, l lease.Lease, _ wire.Params) ([]byte, error) {
	return []byte("intent"), k.write(slowKernel, "", "prepare "+short(l.ID), func() {})
}

// others counts the leases besides f that are bound on its resource.
func (w *world) others(f *facts) (n uint64) {
	for _, other := range w.leases {
		if other != f && other.bound && other.Resource == f.Resource {
			n++
		}
	}
	return n
}

// give binds a lease. The caller holds mu.
func (k kernel) give(f *facts) {
	var stored ledger.Record
	for key, value := range k.provider.data["leases"] {
		if strings.HasSuffix(key, string(f.ID[:])) {
			k.require(stored.Lease.State == 0 && wire.Unmarshal(value, &stored) == nil, "a lease has one record", short(f.ID))
		}
	}
	k.require(string(stored.Intent) == "intent", "the intent is on disk before the kernel is touched", short(f.ID))
	k.require(k.others(f) < capacity[f.Resource], "never two holders, and no grant before a verified teardown", short(f.ID), f.Resource)
	k.require(!f.cutOff || f.forgotten, "no access after a confirmed cut-off", short(f.ID))
	f.bound, f.access, f.endingIn = true, true, nil
}

func (k kernel) Bind(_ context.Context, l lease.Lease, _ wire.Params) (wire.Binding, error) {
	return wire.Binding{}, k.write(slowKernel, failedCall, "bind "+short(l.ID), func() {
		f := k.leases[l.ID]
		k.note("bound", short(l.ID), l.Resource, f.Holder)
		barredAt, barred := k.barred[barKey{f.Pod.UID, f.Resource}]
		k.require(!barred || f.arrived.Before(barredAt), "revocation sticks", short(l.ID))
		k.require(f.binds == 0 || f.forgotten, "a token grants once", short(l.ID))
		k.require(k.provider.ledger[l.ID] != nil, "the ledger has all that is bound", short(l.ID))
		k.give(f)
		f.binds++
		f.mayLastUntil(time.Now().Add(ttl + grace))
	})
}

// begin checks that a lease may be ended now.
func (k kernel) begin(l lease.Lease) {
	var f *facts
	var expired bool
	k.with(func() {
		f = k.leases[l.ID]
		if expired = k.alive() && f.endingIn == nil && !f.excused && !f.promised.IsZero(); expired {
			k.note("expired", short(l.ID))
			k.require(!time.Now().Before(f.promised), "nothing shortens a lease", short(l.ID), time.Until(f.promised))
		}
		if k.alive() {
			f.endingIn = k.process
		}
	})
	if expired {
		held := believes(f.keeper, l.ID)
		k.with(func() { k.require(!held, "a holder gives up before its provider", short(l.ID)) })
	}
}

// take ends access. The caller holds mu.
func (k kernel) take(f *facts) {
	k.require(f.bound || k.others(f) < capacity[f.Resource], "no teardown touches the next holder's resource", short(f.ID))
	f.access = false
}

func (k kernel) Teardown(_ context.Context, l lease.Lease) error {
	k.begin(l)
	return k.write(slowKernel, failedCall, "teardown "+short(l.ID), func() {
		k.note("torn down", short(l.ID))
		k.take(k.leases[l.ID])
		k.leases[l.ID].bound = false
	})
}

func (k kernel) Fence(_ context.Context, l lease.Lease) lease.Isolation {
	k.begin(l)
	return lease.Isolation{CutOff: nil == k.write(slowKernel, failedCall, "fence "+short(l.ID), func() {
		k.note("fenced", short(l.ID))
		k.take(k.leases[l.ID])
	})}
}

func (k kernel) Recover(_ context.Context, leases []lease.Lease) map[wire.LeaseID]error {
	lost := map[wire.LeaseID]error{}
	_ = k.write("", "", "recover "+string(leases[0].Resource.Kind()), func() { // It fails only by a crash.
		for _, l := range leases {
			switch f := k.leases[l.ID]; {
			case l.EarlierBoot:
				k.note("rebuilt", short(l.ID))
				k.require(!k.local, "a reboot ends every node-local lease", short(l.ID))
				if k.give(f); k.provider.stepped {
					f.mayLastUntil(time.Now().Add(ttl + grace))
				}
			case !f.access:
				lost[l.ID] = errors.New("gone")
			}
		}
	})
	return lost
}
