package compute

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"unsafe"
)

const (
	// WorkloadSize is how many bytes a Workload has on the GPU.
	WorkloadSize = 4 * words
	words        = 16 << 20
	blockSize    = 256
)

// A Workload is a buffer of words, and a kernel that sets each to three times itself plus its index.
type Workload struct {
	*Buffer
	kernel uintptr
	host   []uint32
}

// NewWorkload allocates the buffer and loads the kernel.
func (g *GPU) NewWorkload() (*Workload, error) {
	image, err := g.image()
	if err != nil {
		return nil, err
	}
	w := &Workload{host: make([]uint32, words)}
	var module uintptr
	if err := g.do("load the kernel", func() status { return g.loadModule(&module, &image[0]) }); err != nil {
		return nil, err
	}
	if err := g.do("find the kernel", func() status { return g.getFunction(&w.kernel, module, "advance") }); err != nil {
		return nil, err
	}
	w.Buffer, err = g.Allocate(WorkloadSize)
	return w, err
}

// Upload copies the buffer from the host.
func (w *Workload) Upload() error {
	return w.gpu.do("copy to the GPU", func() status { return w.gpu.copyIn(w.Address, &w.host[0], w.size) })
}

// Run launches the kernel and waits for it.
func (w *Workload) Run() error {
	address := w.Address
	args := unsafe.Pointer(&address)
	var pinner runtime.Pinner
	pinner.Pin(args)
	defer pinner.Unpin()
	err := w.gpu.do("launch the kernel", func() status { return w.gpu.launch(w.kernel, words/blockSize, 1, 1, blockSize, 1, 1, 0, 0, &args, 0) })
	return errors.Join(err, w.gpu.Wait())
}

// Verify sends random words through the kernel, and checks every one that comes back.
func (w *Workload) Verify() error {
	seed := rand.Uint32()
	input := func(i int) uint32 { return seed + uint32(i)*2654435761 }
	for i := range w.host {
		w.host[i] = input(i)
	}
	if err := errors.Join(w.Upload(), w.Run()); err != nil {
		return err
	}
	if err := w.gpu.do("copy from the GPU", func() status { return w.gpu.copyOut(&w.host[0], w.Address, w.size) }); err != nil {
		return err
	}
	for i, got := range w.host {
		if want := input(i)*3 + uint32(i); got != want {
			return fmt.Errorf("the GPU computed %#x for word %d, not %#x", got, i, want)
		}
	}
	return nil
}
