// Package verbs drives libibverbs, which it loads at run time, so that neither
// building nor running the binaries needs it.
package verbs

import (
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// library holds the control verbs. Posting and polling are inline functions in C,
// which call through the context's table, and so does Endpoint.
type library struct {
	errno          func() *int32
	getDeviceList  func(count *int32) *uintptr
	freeDeviceList func(list *uintptr)
	getDeviceName  func(device uintptr) string
	openDevice     func(device uintptr) *ibvContext
	closeDevice    func(*ibvContext) int32
	queryPort      func(ctx *ibvContext, port uint8, attr *ibvPortAttr) int32
	allocPD        func(*ibvContext) uintptr
	deallocPD      func(pd uintptr) int32
	regMR          func(pd uintptr, addr *byte, length uintptr, access int32) *ibvMR
	regDMABuf      func(pd uintptr, offset uint64, length uintptr, iova uint64, fd, access int32) *ibvMR // nil before rdma-core 34
	deregMR        func(*ibvMR) int32
	createCQ       func(ctx *ibvContext, entries int32, cqContext, channel uintptr, vector int32) uintptr
	destroyCQ      func(cq uintptr) int32
	createQP       func(pd uintptr, attr *ibvQPInitAttr) *ibvQP
	modifyQP       func(qp *ibvQP, attr *ibvQPAttr, mask int32) int32
	destroyQP      func(*ibvQP) int32
	wcStatusString func(status uint32) string
}

var load = sync.OnceValues(func() (*library, error) {
	handle, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW|purego.RTLD_GLOBAL)
	if err != nil {
		return nil, fmt.Errorf("load libibverbs: %w", err)
	}
	l := new(library)
	for name, fn := range map[string]any{
		"__errno_location": &l.errno, "ibv_wc_status_str": &l.wcStatusString,
		"ibv_get_device_list": &l.getDeviceList, "ibv_free_device_list": &l.freeDeviceList, "ibv_get_device_name": &l.getDeviceName,
		"ibv_open_device": &l.openDevice, "ibv_close_device": &l.closeDevice, "ibv_query_port": &l.queryPort,
		"ibv_alloc_pd": &l.allocPD, "ibv_dealloc_pd": &l.deallocPD, "ibv_reg_mr": &l.regMR, "ibv_dereg_mr": &l.deregMR,
		"ibv_create_cq": &l.createCQ, "ibv_destroy_cq": &l.destroyCQ,
		"ibv_create_qp": &l.createQP, "ibv_modify_qp": &l.modifyQP, "ibv_destroy_qp": &l.destroyQP,
	} {
		symbol, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, fmt.Errorf("load libibverbs: %w", err)
		}
		purego.RegisterFunc(fn, symbol)
	}
	if symbol, err := purego.Dlsym(purego.RTLD_DEFAULT, "ibv_reg_dmabuf_mr"); err == nil {
		purego.RegisterFunc(&l.regDMABuf, symbol)
	}
	return l, nil
})

// create runs a verb that fails by returning NULL and setting the thread's errno.
func create[T comparable](l *library, verb string, call func() T) (T, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := l.errno()
	var null T
	if object := call(); object != null {
		return object, nil
	}
	return null, os.NewSyscallError(verb, syscall.Errno(*errno))
}

// errnoOf converts the result of a verb that returns an errno.
func errnoOf(verb string, result int32) error {
	if result == 0 {
		return nil
	}
	return os.NewSyscallError(verb, syscall.Errno(max(result, -result)))
}

func (l *library) open(name string) (*ibvContext, error) {
	var count int32
	list, err := create(l, "ibv_get_device_list", func() *uintptr { return l.getDeviceList(&count) })
	if err != nil {
		return nil, err
	}
	defer l.freeDeviceList(list)
	for _, device := range unsafe.Slice(list, count) {
		if l.getDeviceName(device) == name {
			return create(l, "ibv_open_device", func() *ibvContext { return l.openDevice(device) })
		}
	}
	return nil, fmt.Errorf("libibverbs finds no device %q; it needs the device's node in /dev/infiniband and its provider library", name)
}

// Available reports why libibverbs cannot be used, if so.
func Available() error {
	_, err := load()
	return err
}
