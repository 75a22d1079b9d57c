// Package compute drives a GPU through the CUDA driver API or through HIP, which it
// loads at run time. The two have the same calls under different names.
package compute

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"
)

// A status is a CUresult or a hipError_t. Zero is success.
type status int32

// A GPU is one open device. It stays open until the process ends.
type GPU struct {
	// enter makes the device the calling thread's.
	enter    func() status
	describe func(status) string
	// image returns the code of the kernel.
	image func() ([]byte, error)

	allocate    func(address *uint64, size uintptr) status
	free        func(address uint64) status
	fill        func(address uint64, value uint8, size uintptr) status
	copyIn      func(address uint64, from *uint32, size uintptr) status
	copyOut     func(to *uint32, address uint64, size uintptr) status
	loadModule  func(module *uintptr, image *byte) status
	getFunction func(function *uintptr, module uintptr, name string) status
	launch      func(function uintptr, gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes uint32, stream uintptr, args *unsafe.Pointer, extra uintptr) status
	synchronize func() status
	library     uintptr
}

// bind loads a library, and points each Go function at its symbol.
func bind(name string, symbols map[string]any) (uintptr, error) {
	library, err := purego.Dlopen(name, purego.RTLD_NOW)
	if err != nil {
		return 0, err
	}
	for symbol, fn := range symbols {
		address, err := purego.Dlsym(library, symbol)
		if err != nil {
			return 0, err
		}
		purego.RegisterFunc(fn, address)
	}
	return library, nil
}

func (g *GPU) check(what string, s status) error {
	if s == 0 {
		return nil
	}
	return fmt.Errorf("%s: %s", what, g.describe(s))
}

// do makes one call on the device.
func (g *GPU) do(what string, call func() status) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := g.check("select the GPU", g.enter()); err != nil {
		return err
	}
	return g.check(what, call())
}

// Wait returns once all that was started on the device has finished.
func (g *GPU) Wait() error { return g.do("wait for the GPU", g.synchronize) }

// A Buffer is device memory.
type Buffer struct {
	gpu *GPU
	// Address is a device pointer.
	Address uint64
	size    uintptr
}

// Allocate returns zeroed memory.
func (g *GPU) Allocate(size uint64) (*Buffer, error) {
	b := &Buffer{gpu: g, size: uintptr(size)}
	if err := g.do(fmt.Sprintf("allocate %d bytes", size), func() status { return g.allocate(&b.Address, b.size) }); err != nil {
		return nil, err
	}
	if err := errors.Join(g.do("zero memory", func() status { return g.fill(b.Address, 0, b.size) }), g.Wait()); err != nil {
		return nil, errors.Join(err, b.Free())
	}
	return b, nil
}

// Free gives the memory back.
func (b *Buffer) Free() error {
	return b.gpu.do("free memory", func() status { return b.gpu.free(b.Address) })
}
