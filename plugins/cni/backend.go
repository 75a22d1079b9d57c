// Package cni is the agent's side of the CNI plugin. It holds one lease for each
// attachment, from ADD until DEL or until the pod's namespace is gone.
package cni

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"fabricbios.io/fabricbios/internal/keylock"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/internal/unixsock"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	keyPrefix       = "cni/"
	reclaimInterval = 5 * time.Second
)

// Config configures Run.
type Config struct {
	Socket string
	Keeper *keeper.Keeper
	Log    *slog.Logger
}

type backend struct {
	Config
	locks keylock.Locks
}

// Run answers the CNI binary until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	listener, err := unixsock.Listen(ctx, cfg.Socket, 0o600)
	if err != nil {
		return err
	}
	b := &backend{Config: cfg}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return unixsock.ServeJSON(ctx, listener, b.handle) })
	for pace.Sleep(ctx, reclaimInterval) {
		b.reclaim(ctx)
	}
	return group.Wait()
}

// Quoting keeps the parts apart, whatever they contain.
func networkPrefix(network string) string { return fmt.Sprintf("%s%q/", keyPrefix, network) }

func key(a agentapi.Attachment) string {
	return fmt.Sprintf("%s%q/%q", networkPrefix(a.Network), a.ContainerID, a.Interface)
}

func (b *backend) handle(ctx context.Context, r agentapi.NetworkRequest) (link agentapi.Link, _ error) {
	unlock, err := b.locks.Lock(ctx, key(r.Attachment))
	if err != nil {
		return link, err
	}
	defer unlock()
	switch r.Verb {
	case agentapi.Add:
		link, err = b.add(ctx, key(r.Attachment), r.Lease)
	case agentapi.Check:
		link, err = b.check(key(r.Attachment))
	case agentapi.Del:
		err = b.Keeper.Release(ctx, key(r.Attachment))
	case agentapi.GC:
		err = b.collect(ctx, r.Attachment.Network, r.Keep)
	case agentapi.Status:
	default:
		err = wire.Errorf(wire.Unsupported, "verb %q", r.Verb)
	}
	if err != nil {
		b.Log.Warn("CNI call failed", "verb", r.Verb, "container", r.Attachment.ContainerID, "err", err)
	}
	return link, err
}

func (b *backend) add(ctx context.Context, key string, l *agentapi.NetworkLease) (agentapi.Link, error) {
	if l == nil {
		return agentapi.Link{}, wire.Errorf(wire.Invalid, "add needs a lease")
	}
	if h, ok := b.Keeper.Get(key); ok && h.Lost == 0 {
		return agentapi.Link{}, wire.Errorf(wire.Conflict, "the container already has %s, under lease %s", l.Link.Name, h.ID)
	}
	netns, err := host.IdentifyNetns(l.Link.Netns)
	if err != nil {
		return agentapi.Link{}, err
	}
	note, err := wire.Marshal(netns)
	if err != nil {
		return agentapi.Link{}, err
	}
	h, err := b.Keeper.Acquire(ctx, keeper.Request{
		Key: key, Note: note, Want: wire.TokenRequest{Pod: l.Pod, Local: &l.Resource}, Params: wire.Params{Link: &l.Link},
	})
	if err != nil {
		return agentapi.Link{}, err
	}
	return describe(h), nil
}

func (b *backend) check(key string) (agentapi.Link, error) {
	h, ok := b.Keeper.Get(key)
	if !ok {
		return agentapi.Link{}, wire.Errorf(wire.NotFound, "the container has no lease for this interface")
	}
	return describe(h), h.Err()
}

func describe(h keeper.Holding) agentapi.Link {
	link := agentapi.Link{Lease: h.ID, Index: int(h.Binding.Link.Index), MAC: net.HardwareAddr(h.Binding.Link.MAC[:]).String()}
	if vf := h.Binding.SRIOV; vf != nil {
		link.PCIAddress = vf.VF.String()
	}
	return link
}

// collect releases a network's leases, except those that the runtime still knows.
func (b *backend) collect(ctx context.Context, network string, keep []agentapi.Attachment) (err error) {
	for _, h := range b.Keeper.List(networkPrefix(network)) {
		if !slices.ContainsFunc(keep, func(a agentapi.Attachment) bool { return key(a) == h.Key }) {
			err = errors.Join(err, b.Keeper.Release(ctx, h.Key))
		}
	}
	return err
}

// reclaim releases the leases whose DEL never came.
func (b *backend) reclaim(ctx context.Context) {
	for _, listed := range b.Keeper.List(keyPrefix) {
		unlock, idle := b.locks.TryLock(listed.Key)
		if !idle {
			continue
		}
		if h, ok := b.Keeper.Get(listed.Key); ok && abandoned(h) {
			b.Log.Info("reclaiming a lease whose network namespace is gone", "lease", h.ID, "err", b.Keeper.Release(ctx, h.Key))
		}
		unlock()
	}
}

func abandoned(h keeper.Holding) bool {
	var ref host.NetnsRef
	if wire.Unmarshal(h.Note, &ref) != nil {
		return false
	}
	netns, err := ref.Open()
	if err == nil {
		netns.Close()
	}
	return errors.Is(err, host.ErrNetnsGone)
}
