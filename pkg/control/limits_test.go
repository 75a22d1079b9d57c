package control_test

import (
	"context"
	"log/slog"
	"sync"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/fabrictest"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

type blob struct {
	Parts [][]byte `tlv:"1"`
}

// A request of hang stays open until its caller gives up.
const hang, quick wire.Operation[blob, wire.Empty] = 1, 2

type scene struct {
	*fabrictest.Fabric
	t              *testing.T
	peer           control.Peer
	greedy, modest fabrictest.Member
	hanging        chan struct{}
}

func newScene(t *testing.T) scene {
	t.Helper()
	f := fabrictest.New(t)
	s := scene{Fabric: f, t: t, greedy: f.Member(t, identity.Agent, "greedy"), modest: f.Member(t, identity.Agent, "modest"), hanging: make(chan struct{}, 4096)}
	server, err := control.Listen(control.ServerConfig{Address: "127.0.0.1:0", Self: f.Member(t, identity.Provider, "p").Self, Log: slog.New(slog.DiscardHandler)})
	check.OK(t, err)
	s.peer = control.ProviderPeer(wire.Provider{Name: "p", Address: server.Address().String()})
	mux := new(control.Mux)
	control.Handle(mux, hang, func(ctx context.Context, _ identity.Principal, _ blob) (wire.Empty, error) {
		s.hanging <- struct{}{}
		<-ctx.Done()
		return wire.Empty{}, nil
	}, identity.Agent)
	nothing := func(context.Context, identity.Principal, blob) (wire.Empty, error) { return wire.Empty{}, nil }
	control.Handle(mux, quick, nothing, identity.Agent, identity.Anonymous)
	control.Handle(mux, wire.Operation[blob, wire.Empty](wire.LeaseRenew), nothing, identity.Agent)
	fabrictest.Go(t, func(ctx context.Context) error {
		defer server.Close()
		return server.Serve(ctx, mux)
	})
	return s
}

func (s scene) call(c *control.Client, op wire.Operation[blob, wire.Empty], kibibytes int) error {
	var request blob
	for range kibibytes {
		request.Parts = append(request.Parts, make([]byte, 1020))
	}
	_, err := control.Call(s.t.Context(), c, s.peer, op, request)
	return err
}

// fill leaves n of the greedy caller's requests open.
func (s scene) fill(n, kibibytes int) {
	var calls sync.WaitGroup
	s.t.Cleanup(calls.Wait)
	for range n {
		calls.Go(func() { _ = s.call(s.greedy.Client, hang, kibibytes) }) // It ends with the test.
		<-s.hanging
	}
}

func (s scene) wantRefusal(err error, text string) {
	s.t.Helper()
	check.Is(s.t, err, wire.Unavailable)
	check.Says(s.t, err, text, "the limit")
	check.OK(s.t, s.call(s.modest.Client, quick, 1000))
	check.OK(s.t, s.call(s.greedy.Client, wire.Operation[blob, wire.Empty](wire.LeaseRenew), 0))
}

func TestOpenRequestsAreLimited(t *testing.T) {
	s := newScene(t)
	s.fill(1024, 0)
	s.wantRefusal(s.call(s.greedy.Client, hang, 0), "1024 such requests open")
}

func TestTheBytesOfOpenRequestsAreLimited(t *testing.T) {
	s := newScene(t)
	s.fill(16, 1000)
	s.wantRefusal(s.call(s.greedy.Client, quick, 1000), "over 16777216 bytes")

	anonymous := control.NewAnonymousClient(s.CA.Trust())
	defer anonymous.Close()
	s.wantRefusal(s.call(anonymous, quick, 300), "over 262144 bytes")
}

// Members have the same bucket, with figures that a loaded machine might never reach.
func TestTheRateIsLimited(t *testing.T) {
	s := newScene(t)
	anonymous := control.NewAnonymousClient(s.CA.Trust())
	defer anonymous.Close()
	var err error
	for n := 0; err == nil && n < 1e5; n++ {
		err = s.call(anonymous, quick, 0)
	}
	s.wantRefusal(err, "100 such requests a second")
}

func TestConnectionsAreLimited(t *testing.T) {
	s := newScene(t)
	another := func() *control.Client {
		c := control.NewClient(s.greedy.Self)
		t.Cleanup(c.Close)
		return c
	}
	check.OK(t, s.call(s.greedy.Client, quick, 0))
	var last *control.Client
	for range 127 {
		last = another()
		check.OK(t, s.call(last, quick, 0))
	}
	s.wantRefusal(s.call(another(), quick, 0), "128 connections")
	last.Close()
	check.Eventually(t, "there is room again", func() bool { return s.call(last, quick, 0) == nil })
}
