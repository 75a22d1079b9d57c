// Package cni is the agent's side of the CNI plugin. It holds one lease for each
// attachment, from ADD until DEL or until the pod's namespace is gone.
package cni

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"fabricbios.io/fabricbios/internal/handover"
	"fabricbios.io/fabricbios/internal/keylock"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/internal/unixsock"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

const keyPrefix = "cni/"

// Config configures Run.
type Config struct {
	Socket string
	// Dir keeps what it takes to undo each ADD. It defaults to a directory beside the socket.
	Dir string
	// HostRoot is where the host's files are, for its IPAM plugins. It defaults to /.
	HostRoot string
	// Allocator is nil without a kubelet.
	Allocator Allocator
	Keeper    *keeper.Keeper
	Log       *slog.Logger
}

// An Allocator knows which VFs the kubelet has given to which pods.
type Allocator interface {
	// AttachVF reports whether a lease's VF is its pod's. If the pod has it through
	// VFIO, the Allocator takes the lease when a container starts, and the caller must not.
	AttachVF(agentapi.NetworkLease) (allocated, vfio bool, err error)
}

type backend struct {
	Config
	handover handover.Dir
	records  records
	locks    keylock.Locks
}

// Run answers the CNI binary until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	cfg.HostRoot = cmp.Or(cfg.HostRoot, "/")
	b := &backend{Config: cfg, handover: handover.Beside(cfg.Socket)}
	b.records = records(cmp.Or(cfg.Dir, filepath.Join(string(b.handover), "attachments")))
	listener, err := unixsock.Listen(ctx, cfg.Socket, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(string(b.handover), 0o700), os.MkdirAll(string(b.records), 0o700)); err != nil {
		return errors.Join(err, listener.Close())
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return unixsock.ServeJSON(ctx, listener, unixsock.Limits{AtOnce: 1024, PerSecond: 5000}, b.handle)
	})
	for said := ""; ctx.Err() == nil; pace.Sleep(ctx, reclaimInterval) {
		err := b.reclaim(ctx)
		if err != nil && err.Error() != said && ctx.Err() == nil {
			b.Log.Warn("cannot reclaim an attachment yet", "err", err)
		}
		said = fmt.Sprint(err)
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
		link, err = b.add(ctx, r)
	case agentapi.Check:
		link, err = b.check(r.Attachment)
	case agentapi.Del:
		err = b.Keeper.Release(ctx, key(r.Attachment))
	case agentapi.GC:
		err = b.collect(ctx, r.Attachment.Network, r.Keep)
	case agentapi.Status:
		_, err = b.Keeper.LocalResources(ctx)
	default:
		err = wire.Errorf(wire.Unsupported, "verb %q", r.Verb)
	}
	if err != nil {
		b.Log.Warn("CNI call failed", "verb", r.Verb, "container", r.Attachment.ContainerID, "err", err)
	}
	return link, err
}

func (b *backend) add(ctx context.Context, r agentapi.NetworkRequest) (agentapi.Link, error) {
	if r.Lease == nil {
		return agentapi.Link{}, wire.Errorf(wire.Invalid, "add needs a lease")
	}
	a, l := r.Attachment, *r.Lease
	if err := b.makeRoom(ctx, a); err != nil {
		return agentapi.Link{}, err
	}
	netns, err := host.IdentifyNetns(l.Link.Netns)
	if err != nil {
		return agentapi.Link{}, err
	}
	var vfio bool
	if l.Link.Allocated = false; b.Allocator != nil && l.Resource.Resource.Kind() == wire.KindVF {
		if l.Link.Allocated, vfio, err = b.Allocator.AttachVF(l); err != nil {
			return agentapi.Link{}, err
		}
	}
	undo := record{Attachment: a, Netns: netns, PodUID: l.Pod.UID, IPAM: r.IPAM}
	if vfio {
		undo.VFIO = l.Resource.Resource.Name()
		return describeVFIO(l), b.records.put(undo)
	}
	note, err := wire.Marshal(netns)
	if err != nil {
		return agentapi.Link{}, err
	}
	h, err := b.Keeper.Acquire(ctx, keeper.Request{
		Key: key(a), Note: note, Want: wire.TokenRequest{Pod: l.Pod, Local: &l.Resource}, Params: wire.Params{Link: &l.Link},
	})
	if err != nil {
		return agentapi.Link{}, err
	}
	if err := b.records.put(undo); err != nil {
		return agentapi.Link{}, errors.Join(err, b.Keeper.Release(ctx, h.Key))
	}
	return describe(h), nil
}

// makeRoom ends the lease of a DEL that the agent missed, and refuses a second ADD without one.
func (b *backend) makeRoom(ctx context.Context, a agentapi.Attachment) error {
	if note, deleted := b.handover.Note(a); deleted {
		err := b.Keeper.Release(ctx, key(a))
		if err == nil && note.Done {
			err = b.records.remove(a)
		}
		if err == nil {
			err = b.handover.Discard(a)
		}
		return err
	}
	if h, ok := b.Keeper.Get(key(a)); ok && h.Lost == 0 {
		return wire.Errorf(wire.Conflict, "the container already has %s, under lease %s", a.Interface, h.ID)
	}
	return nil
}

func (b *backend) check(a agentapi.Attachment) (agentapi.Link, error) {
	if h, ok := b.Keeper.Get(key(a)); ok {
		return describe(h), h.Err()
	}
	r, err := b.records.get(a)
	if _, deleted := b.handover.Note(a); r == nil || r.VFIO == "" || deleted {
		return agentapi.Link{}, cmp.Or(err, wire.Errorf(wire.NotFound, "the container has no lease for this interface"))
	}
	for _, h := range b.Keeper.List("") { // There is none until a container has started.
		if vf := h.Binding.SRIOV; vf != nil && vf.VF.String() == r.VFIO && h.Serves(r.PodUID) {
			err = h.Err()
		}
	}
	return agentapi.Link{PCIAddress: r.VFIO, VFIO: true}, err
}

func describe(h keeper.Holding) agentapi.Link {
	link := agentapi.Link{Lease: h.ID, Index: int(h.Binding.Link.Index), MAC: net.HardwareAddr(h.Binding.Link.MAC[:]).String()}
	if vf := h.Binding.SRIOV; vf != nil {
		link.PCIAddress = vf.VF.String()
	}
	return link
}

func describeVFIO(l agentapi.NetworkLease) agentapi.Link {
	link := agentapi.Link{PCIAddress: l.Resource.Resource.Name(), VFIO: true}
	if mac := l.Link.VF.MAC; mac != nil {
		link.MAC = net.HardwareAddr(mac[:]).String()
	}
	return link
}
