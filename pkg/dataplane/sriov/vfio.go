package sriov

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	vfioDriver = "vfio-pci"
	// vfioContainer gives no access by itself, and serves all of a pod's groups.
	vfioContainer = "/dev/vfio/vfio"
	// Both are under the lease table's limit, so that the cause of a fence is ours to give.
	cutOffTime, fenceTime = 25 * time.Second, 2 * time.Second
)

// group returns the node of the VF's IOMMU group, if the VF could be given out and taken back by it.
func (v vf) group() (string, error) {
	target, err := os.Readlink(v.device.Path("iommu_group"))
	if err != nil {
		return "", errors.New("it has no IOMMU group; turn the IOMMU on in the firmware and the kernel")
	}
	if members := v.children("iommu_group/devices"); len(members) != 1 {
		return "", fmt.Errorf("the IOMMU cannot isolate %q from one another", members)
	}
	if _, err := os.Stat(v.device.Path("reset")); err != nil {
		return "", fmt.Errorf("it cannot be reset: %w", err)
	}
	if driver, err := v.device.Driver(); driver != vfioDriver {
		return "", errors.Join(fmt.Errorf("its driver is %q, not %s", driver, vfioDriver), err)
	}
	return "/dev/vfio/" + filepath.Base(target), nil
}

// checkClosed fails while any process has the group or its device, mappings included.
// The kernel lets only one have a group open, and a device keeps its group open.
func (v vf) checkClosed() error {
	path, err := v.group()
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("a process still has VF %s: %w", v.device, err)
	}
	return f.Close()
}

func (v vf) prepareVFIO(pod *wire.DeviceParams) (intent, error) {
	if err := v.checkClosed(); err != nil {
		return intent{}, wire.Errorf(wire.Held, "%w", err)
	}
	path, err := v.group()
	if err != nil {
		return intent{}, err
	}
	number, err := cgroup.DeviceAt(path)
	if err != nil {
		return intent{}, err
	}
	access, err := cgroup.NewAccess(pod, number)
	return intent{VFIO: &access}, err
}

func (v vf) bindVFIO(access cgroup.Access) (wire.Binding, error) {
	path, ungrouped := v.group()
	container, err := cgroup.DeviceAt(vfioContainer)
	if err = errors.Join(ungrouped, err); err != nil {
		return wire.Binding{}, err
	}
	nodes := []wire.DeviceNode{access.Devices[0].Node(path), container.Node(vfioContainer)}
	return wire.Binding{SRIOV: v.binding(), Device: &wire.DeviceBinding{Nodes: nodes}}, access.Allow()
}

// evict ends the pod's holders, and waits until nobody at all has the VF.
func (v vf) evict(ctx context.Context, access cgroup.Access, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := access.CutOff(ctx); err != nil {
		return err
	}
	return pace.Poll(ctx, probeInterval, v.checkClosed)
}

func (v vf) reset() error { return host.WriteAttr("1", v.device.Path("reset")) }

func (v vf) releaseVFIO(ctx context.Context, in intent) error {
	if err := v.evict(ctx, *in.VFIO, cutOffTime); err != nil {
		return err
	}
	if err := v.reset(); err != nil {
		return err
	}
	if err := v.configure(in.Baseline); err != nil {
		return fmt.Errorf("restore the VF's settings: %w", err)
	}
	return nil
}

// silence stops the VF's queues and, if the NIC can, holds its link down. It cannot
// unbind vfio-pci, which would wait for the holder without limit.
func (v vf) silence(ctx context.Context, access cgroup.Access) error {
	_ = v.configure(wire.VFSettings{LinkState: new(uint8(netlink.VF_LINK_STATE_DISABLE))}) // Not every NIC has it.
	return errors.Join(v.evict(ctx, access, fenceTime), v.reset())
}

// handToVFIO changes the VF's driver. The override is needed for the binding alone.
func (v vf) handToVFIO() error {
	if _, err := os.Stat("/sys/bus/pci/drivers/" + vfioDriver); err != nil {
		return fmt.Errorf("the module %s is not loaded", vfioDriver)
	}
	if _, err := os.Stat(v.device.Path("iommu_group")); err != nil {
		return nil //nolint:nilerr // The inventory says so.
	}
	err := host.WriteAttr(vfioDriver, v.device.Path("driver_override"))
	if err == nil {
		err = v.device.Unbind()
	}
	if err == nil {
		err = v.device.Bind(vfioDriver)
	}
	return errors.Join(err, host.WriteAttr("\n", v.device.Path("driver_override")))
}
