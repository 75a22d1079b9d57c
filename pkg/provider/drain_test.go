package provider_test

import (
	"errors"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

func (s scene) drain() (ended int, _ error) {
	err := control.Stream(s.t.Context(), s.operator.Client, s.p.Peer, wire.ProviderDrain, wire.Empty{}, func(page wire.Leases) error {
		ended += len(page.Leases)
		return nil
	})
	return ended, err
}

func TestADrainEndsEveryLeaseAndGrantsNoMore(t *testing.T) {
	s := newScene(t)
	s.grant(nil)
	s.grant(nil)
	ended, err := s.drain()
	check.OK(t, err)
	check.Equal(t, []int{ended, len(s.p.Leases(t))}, []int{2, 0})
	_, request := s.token(s.controller, func(token *wire.Token) { token.Pod.UID = "replacement" })
	check.Says(t, call(s, s.n1, wire.LeaseAlloc, request), "drained")
}

func TestADrainFailsWhileAccessMayRemain(t *testing.T) {
	s := newScene(t)
	s.grant(nil)
	for _, step := range []leasetest.Step{leasetest.Teardown, leasetest.Fence} {
		s.p.Kernel.On(step, func(lease.Lease) error { return errors.New("it is stuck") })
	}
	_, err := s.drain()
	check.Is(t, err, wire.Fenced)
}

func TestANodeMayNotActAsAnOperator(t *testing.T) {
	s := newScene(t)
	check.Is(t, call(s, s.n1, wire.ProviderDrain, wire.Empty{}), wire.Forbidden)
	check.Is(t, call(s, s.n1, wire.ProviderCheck, wire.Empty{}), wire.Forbidden)
	check.Is(t, call(s, s.n1, wire.Restrict, wire.RestrictRequest{Restriction: wire.Restriction{Holder: "n1"}, Lift: true}), wire.Forbidden)
}
