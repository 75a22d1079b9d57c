package main

import (
	"context"
	"fmt"
	"net"
	"net/rpc"

	"fabricbios.io/fabricbios/internal/verbs"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Peer is this program on n2.
type Peer struct{ region verbs.Endpoint }

// servePeer also runs a UDP echo and iperf3, until its input ends.
func servePeer(context.Context) {
	must(rpc.Register(new(Peer)))
	go rpc.Accept(get(net.Listen("tcp", farHost+peerPort)))
	echo := get(net.ListenPacket("udp", farPod+peerPort))
	go func() {
		for packet := make([]byte, 64); ; {
			if n, from, err := echo.ReadFrom(packet); err == nil {
				_, _ = echo.WriteTo(packet[:n], from) // Its sender may just have been cut off.
			}
		}
	}()
	defer start("iperf3", "--server", "--bind", farPod, "--logfile", "/dev/null").kill()
	fmt.Println("ready")
	awaitEndOfInput()
}

// Shell runs a script.
func (*Peer) Shell(script string, out *[]byte) error { //nolint:unparam // net/rpc sets the signature.
	*out = shell(script)
	return nil
}

func (h *holder) there(script string) { must(h.peer.Call("Peer.Shell", script, new([]byte))) }

// Busy tells how long this node's cores have been busy.
func (*Peer) Busy(_ int, milliseconds *float64) error { //nolint:unparam // net/rpc sets the signature.
	*milliseconds = busy()
	return nil
}

// Region registers memory, and connects its queue pair to the caller's.
func (p *Peer) Region(caller wire.QueuePair, b *wire.RDMABinding) error {
	must(p.region.Open(rdmaPort().RDMAPort, regionSize, true))
	q := p.region.Local
	*b = wire.RDMABinding{RKey: p.region.RKey(), RemoteAddr: p.region.Addr(), QPNum: q.QPNum, GID: q.GID, PSN: q.PSN, MTU: q.MTU}
	return p.region.Connect(caller)
}

// CloseRegion undoes Region.
func (p *Peer) CloseRegion(int, *int) error {
	defer func() { p.region = verbs.Endpoint{} }()
	return p.region.Close()
}
