package sriov

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// children returns the names of the VF's devices of one class, as the host's namespace sees them.
func (v vf) children(class string) (names []string) {
	paths, _ := filepath.Glob(v.device.Path(class + "/*")) // The pattern is well formed.
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}

func (v vf) rdmaDevice() (string, error) {
	if names := v.children("infiniband"); len(names) > 0 {
		return names[0], nil
	}
	return "", fmt.Errorf("%s has no RDMA device in the host's network namespace", v.device)
}

// checkRDMA fails unless the VF has an RDMA device that can be moved. In shared mode every
// namespace can use every device, so a pod's device node would outlast its lease.
func (v vf) checkRDMA() error {
	if _, err := v.rdmaDevice(); err != nil {
		return err
	}
	mode, err := netlink.RdmaSystemGetNetnsMode()
	if err == nil && mode != "exclusive" {
		return errors.New("RDMA devices are shared between network namespaces; set ib_core.netns_mode=0")
	}
	return err
}

// moveRDMA returns the nodes through which the pod can then use the device.
func (v vf) moveRDMA(pod *host.Netns) (*wire.DeviceBinding, error) {
	binding := new(wire.DeviceBinding)
	for _, name := range append(v.children("infiniband_verbs"), "rdma_cm") {
		path := "/dev/infiniband/" + name
		if number, err := cgroup.DeviceAt(path); err == nil { // Each needs a module that may not be loaded.
			binding.Nodes = append(binding.Nodes, number.Node(path))
		}
	}
	name, err := v.rdmaDevice()
	if err != nil {
		return nil, err
	}
	device, err := netlink.RdmaLinkByName(name)
	if err == nil {
		err = netlink.RdmaLinkSetNsFd(device, uint32(pod.Fd()))
	}
	if err != nil {
		return nil, fmt.Errorf("move %s into the pod: %w", name, err)
	}
	return binding, nil
}
