// Package sriov leases the virtual functions of SR-IOV NICs as network interfaces.
package sriov

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

const probeInterval = 20 * time.Millisecond

// Transport serves the resources vf/PCI-ADDRESS. A token for vf/INTERFACE gets any
// free VF of that NIC.
type Transport struct{}

// intent is what puts a VF back as it was found.
type intent struct {
	Netns    host.NetnsRef   `tlv:"1"`
	Driver   string          `tlv:"2"`
	Baseline wire.VFSettings `tlv:"3"`
}

// NodeLocal implements lease.Transport.
func (Transport) NodeLocal() bool { return true }

// Inventory implements lease.Transport.
func (Transport) Inventory() ([]wire.Resource, error) {
	links, err := os.ReadDir("/sys/class/net")
	var all []wire.Resource
	for _, link := range links {
		if vfs, err := resourcesOf(link.Name()); err == nil { // Most interfaces are not PCI devices.
			all = append(all, vfs...)
		}
	}
	return all, err
}

// Resolve implements lease.Transport.
func (Transport) Resolve(id wire.ResourceID) ([]wire.Resource, error) {
	if host.ValidateLinkName("pf", id.Name()) != nil { // A PCI address has colons, and an interface name cannot.
		v, err := findVF(id)
		if err != nil {
			return nil, err
		}
		return []wire.Resource{resource(v.device)}, nil
	}
	vfs, err := resourcesOf(id.Name())
	if err != nil || len(vfs) == 0 {
		return nil, wire.Errorf(wire.NotFound, "pf %q is not a NIC with virtual functions; see its sriov_numvfs in sysfs", id.Name())
	}
	return vfs, nil
}

// Prepare implements lease.Transport.
func (Transport) Prepare(_ context.Context, l lease.Lease, params wire.Params) ([]byte, error) {
	v, err := findVF(l.Resource)
	if err != nil {
		return nil, err
	}
	// Teardown resets the VF, so no lease may get as far as that on one that others use.
	if err := checkIdle(v.device); err != nil {
		return nil, wire.Errorf(wire.Held, "%s: %w", l.Resource, err)
	}
	var in intent
	if in.Netns, err = host.CheckPodLink(params.Link); err != nil {
		return nil, err
	}
	if in.Driver, err = v.device.Driver(); err != nil {
		return nil, err
	}
	if _, in.Baseline, err = v.settings(); err != nil {
		return nil, err
	}
	return wire.Marshal(in)
}

func open(l lease.Lease) (v vf, in intent, err error) {
	if err = wire.Unmarshal(l.Intent, &in); err == nil {
		v, err = findVF(l.Resource)
	}
	return v, in, err
}

// Bind implements lease.Transport.
func (Transport) Bind(ctx context.Context, l lease.Lease, params wire.Params) (wire.Binding, error) {
	v, in, err := open(l)
	if err != nil {
		return wire.Binding{}, err
	}
	link, err := v.setUp(ctx, in.Driver, params.Link.VF)
	if err != nil {
		return wire.Binding{}, err
	}
	pod, err := in.Netns.Open()
	if err != nil {
		return wire.Binding{}, err
	}
	defer pod.Close()
	if err = netlink.LinkSetDown(link); err == nil {
		err = netlink.LinkSetName(link, host.StagingName(l.ID))
	}
	if err == nil {
		err = netlink.LinkSetNsFd(link, pod.Fd())
	}
	if err != nil {
		return wire.Binding{}, fmt.Errorf("move VF %s into the pod: %w", v.device, err)
	}
	bound, err := pod.Activate(l.ID, params.Link)
	return wire.Binding{
		SRIOV: &wire.SRIOVBinding{VF: wire.PCIAddress(v.device), Index: uint16(v.index), PF: wire.PCIAddress(v.pf)},
		Link:  bound,
	}, err
}

// setUp applies a lease's settings, and returns the VF's interface on the host.
func (v vf) setUp(ctx context.Context, driver string, settings wire.VFSettings) (netlink.Link, error) {
	if err := v.configure(settings); err != nil {
		return nil, err
	}
	link, err := hostLink(v.device)
	if err != nil || settings.MAC == nil || bytes.Equal(link.Attrs().HardwareAddr, settings.MAC[:]) {
		return link, err
	}
	// Drivers such as igbvf take up a new MAC only when they are bound.
	if err := v.device.Unbind(); err != nil {
		return nil, err
	}
	return v.rebind(ctx, driver)
}

func (v vf) rebind(ctx context.Context, driver string) (link netlink.Link, err error) {
	if err := v.device.Bind(driver); err != nil {
		return nil, err
	}
	// Some drivers register the interface after their probe has returned.
	err = pace.Poll(ctx, probeInterval, func() (err error) {
		link, err = hostLink(v.device)
		return err
	})
	return link, err
}

// Teardown unbinds the driver, which destroys the interface in whatever namespace
// and under whatever name it is. Clearing the MAC and VLAN would not do: the pod
// gets its traffic back by bouncing the link. A fresh interface on the host is the proof.
func (Transport) Teardown(ctx context.Context, l lease.Lease) error {
	if l.EarlierBoot {
		return nil
	}
	v, in, err := open(l)
	if errors.Is(err, fs.ErrNotExist) { // The VF itself was removed.
		return nil
	}
	if err != nil {
		return err
	}
	if err := v.device.Unbind(); err != nil {
		return err
	}
	if err := v.configure(in.Baseline); err != nil {
		return fmt.Errorf("restore the VF's settings: %w", err)
	}
	_, err = v.rebind(ctx, in.Driver)
	return err
}

// Fence leaves the VF with no driver.
func (Transport) Fence(_ context.Context, l lease.Lease) lease.Isolation {
	if l.EarlierBoot {
		return lease.Isolation{CutOff: true}
	}
	address, err := wire.ParsePCIAddress(l.Resource.Name())
	return lease.Isolation{CutOff: err == nil && host.PCIDevice(address).Unbind() == nil}
}

// Recover implements lease.Transport.
func (Transport) Recover(_ context.Context, leases []lease.Lease) map[wire.LeaseID]error {
	lost := map[wire.LeaseID]error{}
	for _, l := range leases {
		lost[l.ID] = checkBound(l)
	}
	return lost
}

func checkBound(l lease.Lease) error {
	_, in, err := open(l)
	if err != nil {
		return err
	}
	pod, err := in.Netns.Open()
	if err != nil {
		return err
	}
	defer pod.Close()
	if _, err := pod.LinkByIndex(int(l.Binding.Link.Index)); err != nil {
		return fmt.Errorf("the VF is no longer in the pod: %w", err)
	}
	return nil
}
