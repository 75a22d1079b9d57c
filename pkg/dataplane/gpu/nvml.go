package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"fabricbios.io/fabricbios/pkg/wire"
)

// applicationXIDs are raised by a program's own errors, and leave the GPU sound.
var applicationXIDs = []uint64{13, 31, 43, 45, 68, 109}

// nvidia is NVIDIA's driver, through NVML.
type nvidia struct {
	installation
	load func(path string) nvml.Interface
	// procfs and sysfs are where those are mounted.
	procfs, sysfs string

	mu     sync.Mutex
	lib    nvml.Interface // nil until the driver is found, and during a reset
	files  []wire.DriverFile
	events nvml.EventSet
	boards map[nvml.Device]string // those that report to events
	// pending are the faults that were taken from events and not yet passed on.
	pending map[string]error
}

func newNVIDIA(in installation) *nvidia {
	return &nvidia{
		installation: in, procfs: "/proc", sysfs: "/sys", pending: map[string]error{},
		load: func(path string) nvml.Interface { return nvml.New(nvml.WithLibraryPath(path)) },
	}
}

// failure puts a result into words at once, since those come from the library.
func failure(what string, result nvml.Return) error {
	if result == nvml.SUCCESS {
		return nil
	}
	return fmt.Errorf("NVML: %s: %w", what, result)
}

// open starts NVML if it is not running. The caller holds mu.
func (n *nvidia) open() error {
	if n.lib != nil {
		return nil
	}
	library, files, err := n.driverFiles()
	if err != nil {
		return err
	}
	lib := n.load(library)
	if err := failure("start", lib.Init()); err != nil {
		return err
	}
	// Calling a function that the library lacks would end the process. This is the newest that we use.
	if err = lib.Extensions().LookupSymbol("nvmlDeviceGetNumGpuCores"); err != nil {
		err = fmt.Errorf("the NVIDIA driver is older than release 510: %w", err)
	} else {
		var result nvml.Return
		n.events, result = lib.EventSetCreate()
		err = failure("watch for faults", result)
	}
	if err != nil {
		return errors.Join(err, failure("stop", lib.Shutdown()))
	}
	n.lib, n.files, n.boards = lib, files, map[nvml.Device]string{}
	return nil
}

// watch has a GPU report its XIDs. The caller holds mu.
func (n *nvidia) watch(handle nvml.Device, board string) error {
	if _, ok := n.boards[handle]; ok {
		return nil
	}
	if result := handle.RegisterEvents(nvml.EventTypeXidCriticalError, n.events); result != nvml.SUCCESS && result != nvml.ERROR_NOT_SUPPORTED {
		return failure("watch for faults", result)
	}
	n.boards[handle] = board
	return nil
}

func (n *nvidia) faults() map[string]error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.collectFaults()
	faults := n.pending
	n.pending = map[string]error{}
	return faults
}

// collectFaults empties the driver's queue. The caller holds mu.
func (n *nvidia) collectFaults() {
	for n.lib != nil {
		event, result := n.events.Wait(0)
		if result != nvml.SUCCESS {
			return
		}
		if board := n.boards[event.Device]; n.pending[board] == nil && !slices.Contains(applicationXIDs, event.EventData) {
			n.pending[board] = fmt.Errorf("the GPU at %s raised XID %d", board, event.EventData)
		}
	}
}

func (n *nvidia) processes(d device) (pids []int, _ error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.open(); err != nil {
		return nil, err
	}
	handle, result := n.lib.DeviceGetHandleByUUID(d.name)
	if err := failure("find "+d.name, result); err != nil {
		return nil, err
	}
	for i, list := range []func() ([]nvml.ProcessInfo, nvml.Return){
		handle.GetComputeRunningProcesses, handle.GetGraphicsRunningProcesses, handle.GetMPSComputeRunningProcesses,
	} {
		// A GPU may have no graphics or no MPS. One that cannot list its compute processes cannot be verified.
		infos, result := list()
		if result != nvml.SUCCESS && (i == 0 || result != nvml.ERROR_NOT_SUPPORTED) {
			return nil, failure("list the processes of "+d.name, result)
		}
		for _, info := range infos {
			pids = append(pids, int(info.Pid))
		}
	}
	return pids, nil
}

// reset stops NVML meanwhile, because the driver resets no GPU that anything has open.
func (n *nvidia) reset(ctx context.Context, d device) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.collectFaults(); n.lib != nil {
		err := errors.Join(failure("stop", n.events.Free()), failure("stop", n.lib.Shutdown()))
		if n.lib = nil; err != nil {
			return err
		}
	}
	delete(n.pending, d.board)
	return n.run(ctx, smiProgram, "--gpu-reset", "--id="+d.board)
}
