package verbs

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

// An Endpoint is a memory region and a reliable-connected queue pair in a
// protection domain of their own, because an rkey works across its whole domain.
// It is not safe for concurrent use.
type Endpoint struct {
	// Memory is the region. It starts zeroed and lies outside the Go heap.
	Memory []byte
	// Local is what the other end needs to connect.
	Local wire.QueuePair

	lib    *library
	port   agentapi.RDMAPort
	link   ibvPortAttr
	addr   uint64
	access uint32
	ctx    *ibvContext
	pd, cq uintptr
	mr     *ibvMR
	qp     *ibvQP

	postSend func(qp *ibvQP, wr *ibvSendWR, bad **ibvSendWR) int32
	pollCQ   func(cq uintptr, entries int32, wc *ibvWC) int32
}

// Open gives a zero Endpoint a region of size bytes. The peer may read and write a
// served one. Close must follow even if Open fails.
func (e *Endpoint) Open(port agentapi.RDMAPort, size int, served bool) (err error) {
	if err := e.openDomain(port, served); err != nil {
		return err
	}
	if e.Memory, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
		return os.NewSyscallError("mmap", err)
	}
	e.addr = uint64(uintptr(unsafe.Pointer(&e.Memory[0])))
	e.mr, err = create(e.lib, "ibv_reg_mr", func() *ibvMR { return e.lib.regMR(e.pd, &e.Memory[0], uintptr(size), int32(e.access)) })
	if errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("%w; pinning %d bytes needs CAP_IPC_LOCK or a higher memlock limit", err, size)
	}
	if err != nil {
		return err
	}
	return e.createQueuePair()
}

// A DMABuf is another device's memory.
type DMABuf struct {
	FD int
	// Address is the one by which the peer is to name its start.
	Address, Size uint64
}

// OpenDMABuf is like Open, and serves a dma-buf. The endpoint then has no Memory.
func (e *Endpoint) OpenDMABuf(port agentapi.RDMAPort, buf DMABuf) (err error) {
	if err := e.openDomain(port, true); err != nil {
		return err
	}
	if e.lib.regDMABuf == nil {
		return errors.New("this libibverbs cannot register a dma-buf")
	}
	e.addr = buf.Address
	e.mr, err = create(e.lib, "ibv_reg_dmabuf_mr", func() *ibvMR {
		return e.lib.regDMABuf(e.pd, 0, uintptr(buf.Size), buf.Address, int32(buf.FD), int32(e.access))
	})
	if err != nil {
		return fmt.Errorf("register GPU memory with %s: %w", port.Device, err)
	}
	return e.createQueuePair()
}

func (e *Endpoint) openDomain(port agentapi.RDMAPort, served bool) (err error) {
	if e.port, e.access = port, accessLocalWrite; served {
		e.access |= accessRemoteRead | accessRemoteWrite
	}
	if e.lib, err = load(); err != nil {
		return err
	}
	if e.ctx, err = e.lib.open(port.Device); err != nil {
		return err
	}
	purego.RegisterFunc(&e.postSend, e.ctx.postSend)
	purego.RegisterFunc(&e.pollCQ, e.ctx.pollCQ)
	e.pd, err = create(e.lib, "ibv_alloc_pd", func() uintptr { return e.lib.allocPD(e.ctx) })
	return err
}

func (e *Endpoint) createQueuePair() (err error) {
	l := e.lib
	if err := errnoOf("ibv_query_port", l.queryPort(e.ctx, e.port.Port, &e.link)); err != nil {
		return err
	}
	if e.cq, err = create(l, "ibv_create_cq", func() uintptr { return l.createCQ(e.ctx, 2, 0, 0, 0) }); err != nil {
		return err
	}
	attr := ibvQPInitAttr{sendCQ: e.cq, recvCQ: e.cq, maxSendWR: 1, maxRecvWR: 1, maxSendSGE: 1, maxRecvSGE: 1, qpType: qpTypeRC, signalAll: 1}
	if e.qp, err = create(l, "ibv_create_qp", func() *ibvQP { return l.createQP(e.pd, &attr) }); err != nil {
		return err
	}
	var psn [4]byte
	rand.Read(psn[1:])
	e.Local = wire.QueuePair{
		QPNum: e.qp.num, GID: e.port.GID.As16(), PSN: binary.BigEndian.Uint32(psn[:]), LID: e.link.lid, MTU: 1 << (e.link.activeMTU + mtuShift),
	}
	return e.reset()
}

// RKey returns the key with which the peer reaches the region.
func (e *Endpoint) RKey() uint32 { return e.mr.rkey }

// Addr returns the region's address.
func (e *Endpoint) Addr() uint64 { return e.addr }

// Close destroys the endpoint. The queue pair and the region are both tried, since
// the end of either ends access. After an error, Close may be called again.
func (e *Endpoint) Close() error {
	l := e.lib
	if l == nil {
		return nil
	}
	if err := errors.Join(destroy("ibv_destroy_qp", &e.qp, l.destroyQP), destroy("ibv_dereg_mr", &e.mr, l.deregMR)); err != nil {
		return err
	}
	if err := errors.Join(destroy("ibv_destroy_cq", &e.cq, l.destroyCQ), destroy("ibv_dealloc_pd", &e.pd, l.deallocPD)); err != nil {
		return err
	}
	err := destroy("ibv_close_device", &e.ctx, l.closeDevice)
	if e.Memory != nil {
		err = errors.Join(err, os.NewSyscallError("munmap", unix.Munmap(e.Memory)))
		e.Memory = nil
	}
	return err
}

// Reachable reports whether a peer could still get at the region.
func (e *Endpoint) Reachable() bool { return e.qp != nil && e.mr != nil }

func destroy[T comparable](verb string, object *T, call func(T) int32) error {
	var null T
	if *object == null {
		return nil
	}
	if err := errnoOf(verb, call(*object)); err != nil {
		return err
	}
	*object = null
	return nil
}
