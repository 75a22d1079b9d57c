package shim

import (
	"cmp"

	"fabricbios.io/fabricbios/pkg/wire"
)

// These are in bits a second, and are the bounds of Kubernetes' annotations.
const minRate, maxRate, megabit = 1e3, 1e15, 1e6

// bandwidth is the capability of that name, in bits. A pod's annotation sets it, so it
// can lower the network's rate and never raise it.
type bandwidth struct{ IngressRate, IngressBurst, EgressRate, EgressBurst uint64 }

func (b bandwidth) check(v *values) {
	for key, rate := range map[string]uint64{"ingressRate": b.IngressRate, "egressRate": b.EgressRate} {
		if rate != 0 && (rate < minRate || rate > maxRate) {
			v.fail("bandwidth.%s is %d; want 0, or %.0f to %.0e bits a second", key, rate, minRate, maxRate)
		}
	}
}

// lower takes zero for no limit.
func lower(a, b uint64) uint64 { return min(cmp.Or(a, b), cmp.Or(b, a)) }

func (b bandwidth) limitVF(v *values, s *wire.VFSettings) {
	if b.IngressRate != 0 {
		v.fail("bandwidth.ingressRate is set, and a NIC can limit only what a VF sends")
	}
	if b.EgressRate == 0 {
		return
	}
	s.MaxRate = new(uint32(lower(uint64(valueOf(s.MaxRate)), (b.EgressRate+megabit-1)/megabit)))
	if s.MinRate != nil {
		s.MinRate = new(min(*s.MinRate, *s.MaxRate))
	}
}

// limitMacvlan returns the rate to reserve. Nothing arbitrates between the macvlans
// of a parent, so one is guaranteed its rate only in that none may exceed its own.
func (b bandwidth) limitMacvlan(rates wire.VFSettings, params *wire.MacvlanParams) uint64 {
	params.EgressBurst, params.IngressRate, params.IngressBurst = b.EgressBurst, b.IngressRate, b.IngressBurst
	return lower(uint64(cmp.Or(valueOf(rates.MaxRate), valueOf(rates.MinRate)))*megabit, b.EgressRate)
}
