package gpu

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"fabricbios.io/fabricbios/internal/compute"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	faultPoll = time.Second
	rocmDir   = "/opt/rocm/lib"
)

// Monitor implements lease.Repairable. A fault fences all that is on its board.
func (t *Transport) Monitor(ctx context.Context, fault func(wire.ResourceID, error)) {
	_, _ = t.Inventory() // A driver reports faults only once it is loaded.
	for pace.Sleep(ctx, faultPoll) {
		for _, driver := range t.drivers {
			for board, cause := range driver.faults() {
				t.noteReset(board, false)
				for _, d := range t.onBoard(board) {
					if t.selects(d) {
						fault(wire.KindGPU.Resource(d.name), cause)
					}
				}
			}
		}
	}
}

func (t *Transport) onBoard(board string) []device {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(t.known)), func(d device) bool { return d.board != board })
}

func (t *Transport) noteReset(board string, reset bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.justReset[board] = reset
}

// Restore implements lease.Repairable. A board's partitions share one reset, which
// may remove them; they can then be made again and restored without another.
func (t *Transport) Restore(ctx context.Context, id wire.ResourceID) error {
	d, err := t.find(id.Name())
	if err != nil {
		return err
	}
	t.mu.Lock()
	justReset := t.justReset[d.board]
	t.mu.Unlock()
	if !justReset {
		if err := t.checkIdle(d.board); err != nil {
			return err
		}
		if err := d.driver.reset(ctx, d); err != nil {
			return fmt.Errorf("reset: %w", err)
		}
		t.noteReset(d.board, true)
		if d, err = t.find(id.Name()); err != nil {
			return fmt.Errorf("it is gone since its reset; if it is a MIG instance, create it again and repeat this: %w", err)
		}
	}
	if err := t.host.run(ctx, slices.Concat(t.cfg.SelfTest, d.selfTest)...); err != nil {
		t.noteReset(d.board, false)
		return fmt.Errorf("self-test: %w", err)
	}
	return nil
}

// checkIdle makes sure that a reset takes nobody else's work with it.
func (t *Transport) checkIdle(board string) error {
	all, _ := t.devices() // What cannot be listed cannot be in use.
	for _, d := range all {
		if d.board != board {
			continue
		}
		pids, err := d.driver.processes(d)
		t.mu.Lock()
		leased := slices.ContainsFunc(slices.Collect(maps.Values(t.tenants)), func(ten tenant) bool { return ten.GPU == d.name })
		t.mu.Unlock()
		if err != nil || leased || len(pids) > 0 {
			return errors.Join(fmt.Errorf("a reset would break %s, which is in use", d.name), err)
		}
	}
	return nil
}

// SelfTest allocates memory on a GPU, copies to it, launches a kernel and checks the
// result. It is meant for a process of its own, which a broken GPU may hang or crash.
func SelfTest(args []string) error {
	var gpu *compute.GPU
	var err error
	switch {
	case len(args) == 2 && args[0] == "cuda":
		// A MIG instance can be chosen in no other way.
		if err = os.Setenv("CUDA_VISIBLE_DEVICES", args[1]); err == nil {
			gpu, err = compute.OpenCUDA(cudaLibrary, "")
		}
	case len(args) == 2 && args[0] == "hip":
		gpu, err = compute.OpenHIP(rocmDir, args[1])
	default:
		err = fmt.Errorf("the arguments are %q; want cuda UUID, or hip PCI-ADDRESS", args)
	}
	if err != nil {
		return err
	}
	w, err := gpu.NewWorkload()
	if err != nil {
		return err
	}
	return errors.Join(w.Verify(), w.Free())
}
