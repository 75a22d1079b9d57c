package verbs

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"slices"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// A request is retried 6 times, each after 4.096 µs << 18, so a queue pair reports
	// a dead peer after about 8 s. Soft-RoCE takes 7, the most, to mean for ever.
	ackTimeout = 18
	retries    = 6
	rnrTimer   = 12
	// spinFor is how long a poll spins before it starts to sleep.
	spinFor = 100 * time.Microsecond
)

func (e *Endpoint) modify(attr ibvQPAttr, mask int32) error {
	if !e.Reachable() {
		return errors.New("the endpoint is closed")
	}
	return errnoOf("ibv_modify_qp", e.lib.modifyQP(e.qp, &attr, attrState|mask))
}

// reset takes the queue pair to INIT, where it answers nobody.
func (e *Endpoint) reset() error {
	if err := e.modify(ibvQPAttr{state: stateReset}, 0); err != nil {
		return err
	}
	return e.modify(ibvQPAttr{state: stateInit, port: e.port.Port, access: e.access}, attrPKeyIndex|attrPort|attrAccessFlags)
}

// Connect connects the queue pair to a peer, in place of any earlier one.
func (e *Endpoint) Connect(peer wire.QueuePair) error {
	if !slices.Contains([]uint16{256, 512, 1024, 2048, 4096}, peer.MTU) || peer.QPNum>>24 != 0 || peer.PSN>>24 != 0 {
		return wire.Errorf(wire.Invalid, "a queue pair needs a 24-bit qpNum and psn, and an mtu of 256, 512, 1024, 2048 or 4096")
	}
	ready := ibvQPAttr{
		state: stateRTR, pathMTU: uint32(bits.TrailingZeros16(min(peer.MTU, e.Local.MTU)) - mtuShift),
		destQPNum: peer.QPNum, rqPSN: peer.PSN, maxDestRdAtomic: 16, minRNRTimer: rnrTimer,
	}
	if err := e.address(&ready, peer); err != nil {
		return err
	}
	if err := e.reset(); err != nil {
		return err
	}
	if err := e.modify(ready, attrAV|attrPathMTU|attrDestQPNum|attrRQPSN|attrMaxDestRdAtomic|attrMinRNRTimer); err != nil {
		return err
	}
	return e.modify(ibvQPAttr{state: stateRTS, sqPSN: e.Local.PSN, timeout: ackTimeout, retryCount: retries, rnrRetry: retries, maxRdAtomic: 1},
		attrSQPSN|attrTimeout|attrRetryCount|attrRNRRetry|attrMaxRdAtomic)
}

// Write copies the first n bytes of Memory to the peer.
func (e *Endpoint) Write(ctx context.Context, n int, addr uint64, rkey uint32) error {
	return e.transfer(ctx, "WRITE", ibvSendWR{opcode: opRDMAWrite, remoteAddr: addr, rkey: rkey}, n)
}

// Read copies n bytes from the peer to the start of Memory.
func (e *Endpoint) Read(ctx context.Context, n int, addr uint64, rkey uint32) error {
	return e.transfer(ctx, "READ", ibvSendWR{opcode: opRDMARead, remoteAddr: addr, rkey: rkey}, n)
}

func (e *Endpoint) transfer(ctx context.Context, name string, wr ibvSendWR, n int) error {
	if !e.Reachable() {
		return errors.New("the endpoint is closed")
	}
	wr.sgList, wr.numSGE = &ibvSGE{addr: e.Addr(), length: uint32(n), lkey: e.mr.lkey}, 1
	var pinner runtime.Pinner
	pinner.Pin(wr.sgList)
	defer pinner.Unpin()
	var bad *ibvSendWR
	if err := errnoOf("ibv_post_send", e.postSend(e.qp, &wr, &bad)); err != nil {
		return err
	}

	var wc ibvWC
	for start := time.Now(); ctx.Err() == nil; {
		switch completions := e.pollCQ(e.cq, 1, &wc); {
		case completions < 0:
			return errnoOf("ibv_poll_cq", completions)
		case completions > 0 && wc.status != 0:
			return fmt.Errorf("RDMA %s: %s", name, e.lib.wcStatusString(wc.status))
		case completions > 0:
			return nil
		case time.Since(start) > spinFor:
			time.Sleep(time.Since(start) / 8)
		}
	}
	// The abandoned request must not complete in place of a later one.
	return errors.Join(ctx.Err(), e.modify(ibvQPAttr{state: stateReset}, 0))
}
