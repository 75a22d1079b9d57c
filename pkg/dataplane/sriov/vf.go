package sriov

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A vf is a virtual function and its place on the physical one.
type vf struct {
	device, pf host.PCIDevice
	index      int
}

func findVF(id wire.ResourceID) (vf, error) {
	address, err := wire.ParsePCIAddress(id.Name())
	if err != nil {
		return vf{}, err
	}
	device := host.PCIDevice(address)
	pf, err := device.PF()
	if err != nil {
		return vf{}, wire.Errorf(wire.NotFound, "deviceID %s is not a virtual function: %w", device, err)
	}
	siblings, err := pf.VFs()
	if err != nil {
		return vf{}, err
	}
	return vf{device, pf, slices.Index(siblings, device)}, nil
}

// resourcesOf returns the VFs of the named interface.
func resourcesOf(pf string) ([]wire.Resource, error) {
	device, err := host.LinkDevice(pf)
	if err != nil {
		return nil, err
	}
	vfs, err := device.VFs()
	resources := make([]wire.Resource, len(vfs))
	for i, vf := range vfs {
		resources[i] = resource(vf)
	}
	return resources, err
}

func resource(device host.PCIDevice) wire.Resource {
	r := wire.Resource{ID: wire.KindVF.Resource(device.String()), Type: wire.TypeNet}
	if err := checkIdle(device); err != nil {
		r.Unavailable = err.Error()
	}
	return r
}

func hostLink(device host.PCIDevice) (netlink.Link, error) {
	name, err := device.Link()
	if err != nil {
		return nil, err
	}
	return netlink.LinkByName(name)
}

// checkIdle fails if the host or other software uses a VF.
func checkIdle(device host.PCIDevice) error {
	link, err := hostLink(device)
	if err != nil {
		return err
	}
	addresses, err := netlink.AddrList(link, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return err
	}
	if link.Attrs().MasterIndex != 0 || slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.IP.IsGlobalUnicast() }) {
		return fmt.Errorf("the host uses it as %s", link.Attrs().Name)
	}
	return nil
}
