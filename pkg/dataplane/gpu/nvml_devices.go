package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"fabricbios.io/fabricbios/internal/topology"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

const computeAccess = wire.GPUAllocate | wire.GPUCopy | wire.GPULaunch

func (n *nvidia) list() (all []device, _ error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.open(); err != nil {
		return nil, err
	}
	count, result := n.lib.DeviceGetCount()
	err := failure("count the GPUs", result)
	for i := range count {
		found, failed := n.board(i)
		if all = append(all, found...); failed != nil {
			err = errors.Join(err, fmt.Errorf("GPU %d: %w", i, failed))
		}
	}
	return all, err
}

// board returns a GPU or, in MIG mode, its instances.
func (n *nvidia) board(index int) ([]device, error) {
	handle, result := n.lib.DeviceGetHandleByIndex(index)
	if err := failure("open", result); err != nil {
		return nil, err
	}
	uuid, r1 := handle.GetUUID()
	model, r2 := handle.GetName()
	pci, r3 := handle.GetPciInfo()
	minor, r4 := handle.GetMinorNumber()
	if err := failure("describe", cmp.Or(r1, r2, r3, r4)); err != nil {
		return nil, err
	}
	board := fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
	if err := n.watch(handle, board); err != nil {
		return nil, err
	}
	d := device{
		name: uuid, driver: n, board: board, aliases: []string{"nvidia"}, access: computeAccess | wire.GPUGraphics,
		info: topology.Locate(n.sysfs, "bus/pci/devices", board), files: n.files, selfTest: []string{"cuda", uuid},
	}
	d.info.Model = model
	var lacksOwn, lacksShared error
	d.own, lacksOwn = n.nodes(fmt.Sprint("/dev/nvidia", minor))
	d.shared, lacksShared = n.nodes("/dev/nvidiactl", "/dev/nvidia-uvm")
	optional, _ := n.nodes("/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
	if d.shared = append(d.shared, optional...); lacksOwn != nil || lacksShared != nil {
		d.missing = fmt.Errorf("a device node is missing; nvidia-modprobe -u -c %d makes it: %w", minor, errors.Join(lacksOwn, lacksShared))
	}
	if mode, _, result := handle.GetMigMode(); result == nvml.SUCCESS && mode == nvml.DEVICE_MIG_ENABLE {
		return n.instances(handle, d, minor)
	}
	memory, result := handle.GetMemoryInfo()
	if err := failure("read the size of memory", result); err != nil {
		return nil, err
	}
	d.memory, d.info.ComputeUnits = memory.Total, multiprocessors(handle)
	return []device{d}, nil
}

// multiprocessors works from the number of cores, which is all that NVML tells of a
// whole GPU. It is 0 if not known.
func multiprocessors(handle nvml.Device) uint32 {
	cores, r1 := handle.GetNumGpuCores()
	major, minor, r2 := handle.GetCudaComputeCapability()
	switch {
	case cmp.Or(r1, r2) != nvml.SUCCESS:
		return 0
	case major == 7 || minor == 0 && (major == 6 || major == 8):
		return uint32(cores / 64)
	default:
		return uint32(cores / 128)
	}
}

func (n *nvidia) instances(parent nvml.Device, whole device, minor int) (all []device, _ error) {
	count, result := parent.GetMaxMigDeviceCount()
	err := failure("count the MIG instances", result)
	for i := range count {
		handle, result := parent.GetMigDeviceHandleByIndex(i)
		if result == nvml.ERROR_NOT_FOUND {
			continue
		}
		if result != nvml.SUCCESS {
			return nil, failure("open a MIG instance", result)
		}
		uuid, r1 := handle.GetUUID()
		size, r2 := handle.GetAttributes()
		gi, r3 := handle.GetGpuInstanceId()
		ci, r4 := handle.GetComputeInstanceId()
		if err := failure("describe a MIG instance", cmp.Or(r1, r2, r3, r4)); err != nil {
			return nil, err
		}
		d, info := whole, *whole.info
		d.name, d.aliases, d.selfTest = uuid, []string{"nvidia", whole.name}, []string{"cuda", uuid}
		d.memory, d.access, d.info, info.ComputeUnits = size.MemorySizeMB<<20, computeAccess, &info, size.MultiprocessorCount
		// Every instance is reached through its GPU's node, and guarded by two capabilities.
		var lacks error
		d.own, lacks = n.capabilities(fmt.Sprintf("gpu%d/gi%d/access", minor, gi), fmt.Sprintf("gpu%d/gi%d/ci%d/access", minor, gi, ci))
		if d.shared = slices.Concat(whole.own, whole.shared); size.ComputeInstanceSliceCount != size.GpuInstanceSliceCount {
			lacks = errors.New("this compute instance shares its memory with others; make one that fills its GPU instance")
		}
		d.missing = errors.Join(whole.missing, lacks)
		all = append(all, d)
	}
	if err == nil && len(all) == 0 {
		err = errors.New("it is in MIG mode and has no instance")
	}
	return all, err
}

// capabilities returns the nodes of the driver's capabilities.
func (n *nvidia) capabilities(names ...string) ([]wire.DeviceNode, error) {
	table, err := host.ReadAttr(n.procfs, "driver/nvidia-caps/mig-minors")
	var paths []string
	for line := range strings.Lines(table) {
		if name, minor, _ := strings.Cut(strings.TrimSpace(line), " "); slices.Contains(names, name) {
			paths = append(paths, "/dev/nvidia-caps/nvidia-cap"+minor)
		}
	}
	if len(paths) != len(names) {
		return nil, errors.Join(fmt.Errorf("the driver lacks the capabilities %q", names), err)
	}
	return n.nodes(paths...)
}
