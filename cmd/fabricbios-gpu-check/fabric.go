package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"slices"

	"fabricbios.io/fabricbios/pkg/capability"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/dataplane/gpu"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/provider"
	"fabricbios.io/fabricbios/pkg/wire"
)

const node = "gpu-check"

// A fabric is a provider of GPUs on loopback, with an agent's connection to it.
type fabric struct {
	peer     control.Peer
	client   *control.Client
	operator *identity.Self
	undo     []func() error
}

func startFabric(ctx context.Context, pattern string) (_ *fabric, err error) {
	f := new(fabric)
	defer func() {
		if err != nil {
			err = errors.Join(err, f.stop())
		}
	}()
	ca, err := identity.NewCA()
	if err != nil {
		return nil, err
	}
	members := map[identity.Role]*identity.Self{}
	for _, role := range []identity.Role{identity.Provider, identity.Agent, identity.Operator} {
		if members[role], err = identity.Enrol(ctx, "", ca.Trust(), ca.Enroller(identity.Principal{Role: role, Name: node})); err != nil {
			return nil, err
		}
	}
	p, err := f.openProvider(pattern)
	if err != nil {
		return nil, err
	}
	server, err := p.Listen(provider.ServerConfig{Self: members[identity.Provider], Address: "127.0.0.1:0", PublicIP: netip.MustParseAddr("127.0.0.1")})
	if err != nil {
		return nil, err
	}
	f.peer, f.client, f.operator = server.Peer(), control.NewClient(members[identity.Agent]), members[identity.Operator]
	ctx, cancel := context.WithCancel(ctx)
	served := make(chan error)
	go func() { served <- server.Serve(ctx) }()
	f.undo = append(f.undo, func() error {
		f.client.Close()
		cancel()
		return <-served
	})
	return f, nil
}

func (f *fabric) openProvider(pattern string) (*provider.Provider, error) {
	clock, err := host.NewClock()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "fabricbios-gpu-check-")
	if err != nil {
		return nil, err
	}
	f.undo = append(f.undo, func() error { return os.RemoveAll(dir) })
	p, err := provider.Open(provider.Config{
		Name: node, StateDir: dir, Clock: clock, Log: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})),
		Transports: map[wire.Kind]lease.Transport{wire.KindGPU: gpu.New(gpu.Config{Include: []string{pattern}, Exclude: []string{"amd"}})},
	})
	if err == nil {
		f.undo = append(f.undo, p.Close)
	}
	return p, err
}

func (f *fabric) stop() (err error) {
	for _, undo := range slices.Backward(f.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (f *fabric) idleGPU(ctx context.Context) (wire.Resource, error) {
	var all []wire.Resource
	err := control.Stream(ctx, f.client, f.peer, wire.ResourceQuery, wire.Empty{}, func(page wire.Resources) error {
		all = append(all, page.Resources...)
		return nil
	})
	for _, r := range all {
		if r.Unavailable == "" && r.Fence == nil {
			return r, nil
		}
		err = errors.Join(err, fmt.Errorf("%s: %s", r.ID, r.Unavailable))
	}
	return wire.Resource{}, fmt.Errorf("there is no idle NVIDIA GPU: %w", err)
}

// mint makes up a pod for each token, as a revocation bars the last one.
func (f *fabric) mint(ctx context.Context, want wire.LocalResource) (wire.Signed, error) {
	reply, err := control.Call(ctx, f.client, f.peer, wire.TokenMint, wire.TokenRequest{Pod: wire.Pod{UID: rand.Text()}, Local: &want})
	return reply.Token, err
}

func (f *fabric) renew(ctx context.Context, id wire.LeaseID) error {
	reply, err := control.Call(ctx, f.client, f.peer, wire.LeaseRenew, wire.RenewRequest{Leases: []wire.LeaseID{id}})
	if err == nil && reply.Results[0].Status != wire.OK {
		err = fmt.Errorf("renew: %w", reply.Results[0].Status)
	}
	return err
}

func (f *fabric) revoke(ctx context.Context, id wire.LeaseID) error {
	signed, err := capability.Revoke(f.operator, node, id, "")
	if err == nil {
		_, err = control.Call(ctx, f.client, f.peer, wire.RevokeBroadcast, signed)
	}
	return err
}

func (f *fabric) lease(ctx context.Context, id wire.LeaseID) (l wire.Lease, _ error) {
	err := control.Stream(ctx, f.client, f.peer, wire.LeaseQuery, wire.QueryRequest{Lease: &id}, func(page wire.Leases) error {
		l = page.Leases[0]
		return nil
	})
	return l, err
}
