package discovery

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// datagramSize fits Ethernet's MTU, also with IPv6 and a tunnel. A solicitation is padded to it.
	datagramSize = 1400
	// A datagram is good for window on either side of its time. Within that, memory stops a replay.
	window = time.Minute

	solicitationPurpose = "solicitation"
)

// Listen opens a socket on an address, or joins a multicast group on a link. With no link, routing picks one.
func Listen(address netip.AddrPort, link string) (_ *net.UDPConn, err error) {
	if !address.Addr().IsMulticast() {
		return net.ListenUDP("udp", net.UDPAddrFromAddrPort(address))
	}
	var on *net.Interface
	if link != "" {
		if on, err = net.InterfaceByName(link); err != nil {
			return nil, fmt.Errorf("interface %q: %w", link, err)
		}
	}
	return net.ListenMulticastUDP("udp", on, net.UDPAddrFromAddrPort(address))
}

// pack frames a message. With no signer, it goes unsigned.
func pack(op wire.Opcode, signer *identity.Self, purpose string, message any) (_ []byte, err error) {
	var signed wire.Signed
	if signer == nil {
		signed.Body, err = wire.Marshal(message)
	} else {
		signed, err = signer.Sign(purpose, message)
	}
	payload, marshalErr := wire.Marshal(signed)
	var datagram bytes.Buffer
	err = errors.Join(err, marshalErr, wire.WriteFrame(&datagram, wire.Frame{Op: op, Payload: payload}))
	return datagram.Bytes(), err
}

// receive calls fn with each datagram that has a frame of one operation, until ctx ends.
func receive(ctx context.Context, socket *net.UDPConn, op wire.Opcode, fn func(_ wire.Signed, size int, from netip.AddrPort)) error {
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	for buffer := make([]byte, 1<<16); ; {
		size, from, err := socket.ReadFromUDPAddrPort(buffer)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		var signed wire.Signed
		if frame, err := wire.ReadFrame(bytes.NewReader(buffer[:size])); err == nil && frame.Op == op && wire.Unmarshal(frame.Payload, &signed) == nil {
			fn(signed, size, from)
		}
	}
}

func checkTime(issued time.Time) error {
	if off := time.Since(issued); off.Abs() > window {
		return wire.Errorf(wire.Replayed, "it is dated %v ago, and the limit is %v either way; compare the clocks", off.Round(time.Second), window)
	}
	return nil
}
