package main

import (
	"context"
	"net/netip"
	"time"

	"fabricbios.io/fabricbios/internal/verbs"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/wire"
)

const regionSize, smallIO, largeIO = 4 << 20, 4 << 10, 64 << 10

func rdmaPort() rdma.Port {
	ports := rdma.Ports{Sysfs: "/sys"}
	return ports.Toward(get(ports.List())[0], netip.MustParseAddr("::ffff:"+farHost))
}

type region struct {
	*holder
	port rdma.Port
}

func (r *region) request() request {
	return request{provider: n2, resource: wire.KindRDMA.Resource(r.port.Device), size: regionSize}
}

func (r *region) attach(ctx context.Context, reply wire.AllocReply) path {
	return r.connect(ctx, func(q wire.QueuePair) wire.RDMABinding {
		get(control.Call(ctx, r.agent, n2, wire.LeaseBind, wire.BindRequest{Lease: reply.Lease.ID, Peer: q}))
		return *reply.Binding.RDMA
	}, func() {})
}

func (r *region) byHand(ctx context.Context) path {
	return r.connect(ctx, func(q wire.QueuePair) (b wire.RDMABinding) {
		must(r.peer.Call("Peer.Region", q, &b))
		return b
	}, r.closeRegion)
}

func (h *holder) closeRegion() { must(h.peer.Call("Peer.CloseRegion", 0, new(int))) }

func (r *region) connect(ctx context.Context, introduce func(wire.QueuePair) wire.RDMABinding, leave func()) path {
	e := new(verbs.Endpoint)
	must(e.Open(r.port.RDMAPort, largeIO, false))
	b := introduce(e.Local)
	must(e.Connect(wire.QueuePair{QPNum: b.QPNum, GID: b.GID, PSN: b.PSN, MTU: b.MTU}))
	ctx, abort := context.WithTimeout(ctx, time.Minute)
	return path{
		op: func() error { return e.Write(ctx, smallIO, b.RemoteAddr, b.RKey) },
		load: func() float64 {
			return repeat(largeIO, func() error { return e.Write(ctx, largeIO, b.RemoteAddr, b.RKey) })
		},
		abort: abort,
		close: func() {
			abort()
			must(e.Close())
			leave()
		},
	}
}

func (*region) close(context.Context) {}
