// Package macvlan leases macvlan interfaces on the links of the host.
package macvlan

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

var modes = map[string]netlink.MacvlanMode{
	"":         netlink.MACVLAN_MODE_BRIDGE,
	"bridge":   netlink.MACVLAN_MODE_BRIDGE,
	"private":  netlink.MACVLAN_MODE_PRIVATE,
	"vepa":     netlink.MACVLAN_MODE_VEPA,
	"passthru": netlink.MACVLAN_MODE_PASSTHRU,
}

// Transport serves the resources macvlan/PARENT. A lease's intent is its host.NetnsRef.
type Transport struct{}

// NodeLocal implements lease.Transport.
func (Transport) NodeLocal() bool { return true }

// Inventory leaves out veths, of which a node has one for each pod. They can still be leased.
func (Transport) Inventory() ([]wire.Resource, error) {
	links, err := host.Links()
	var parents []wire.Resource
	for _, link := range links {
		if link.Attrs().EncapType == "ether" && link.Type() != "veth" && link.Type() != "macvlan" && !isVF(link) {
			parents = append(parents, resource(link))
		}
	}
	return parents, err
}

func isVF(link netlink.Link) bool {
	device, err := host.LinkDevice(link.Attrs().Name)
	if err == nil {
		_, err = device.PF()
	}
	return err == nil
}

func resource(parent netlink.Link) wire.Resource {
	return wire.Resource{ID: wire.KindMacvlan.Resource(parent.Attrs().Name), Type: wire.TypeNet, Shared: true}
}

// Resolve implements lease.Transport.
func (Transport) Resolve(id wire.ResourceID) ([]wire.Resource, error) {
	parent, err := findParent(id)
	if err != nil {
		return nil, err
	}
	return []wire.Resource{resource(parent)}, nil
}

func findParent(id wire.ResourceID) (netlink.Link, error) {
	if err := host.ValidateLinkName("master", id.Name()); err != nil {
		return nil, err
	}
	parent, err := netlink.LinkByName(id.Name())
	if err != nil {
		return nil, wire.Errorf(wire.NotFound, "master %q: %w", id.Name(), err)
	}
	if encapsulation := parent.Attrs().EncapType; encapsulation != "ether" {
		return nil, wire.Errorf(wire.Invalid, "master %q is a %s link; want Ethernet", id.Name(), encapsulation)
	}
	return parent, nil
}

// Prepare implements lease.Transport.
func (Transport) Prepare(_ context.Context, _ lease.Lease, params wire.Params) ([]byte, error) {
	ref, err := host.CheckPodLink(params.Link)
	if err != nil {
		return nil, err
	}
	if _, ok := modes[params.Link.Macvlan.Mode]; !ok {
		return nil, wire.Errorf(wire.Invalid, "mode is %q; want bridge, private, vepa or passthru", params.Link.Macvlan.Mode)
	}
	return wire.Marshal(ref)
}

// Bind creates the interface inside the pod, so it never exists on the host.
func (Transport) Bind(_ context.Context, l lease.Lease, params wire.Params) (wire.Binding, error) {
	parent, err := findParent(l.Resource)
	if err != nil {
		return wire.Binding{}, err
	}
	pod, err := openPod(l)
	if err != nil {
		return wire.Binding{}, err
	}
	defer pod.Close()

	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.ParentIndex, attrs.Namespace = host.StagingName(l.ID), parent.Attrs().Index, netlink.NsFd(pod.Fd())
	options := params.Link.Macvlan
	if err := netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: modes[options.Mode], BCQueueLen: options.BroadcastQueue}); err != nil {
		return wire.Binding{}, fmt.Errorf("create a macvlan on %s: %w", l.Resource.Name(), err)
	}
	link, err := pod.Activate(l.ID, params.Link)
	return wire.Binding{Link: link}, err
}

func openPod(l lease.Lease) (*host.Netns, error) {
	if l.EarlierBoot {
		return nil, host.ErrNetnsGone
	}
	var ref host.NetnsRef
	if err := wire.Unmarshal(l.Intent, &ref); err != nil {
		return nil, err
	}
	return ref.Open()
}

// leased returns the lease's interface, whatever the pod has renamed it to.
func leased(pod *host.Netns, l lease.Lease) ([]netlink.Link, error) {
	links, err := pod.Links()
	return slices.DeleteFunc(links, func(link netlink.Link) bool {
		a := link.Attrs()
		sameIndex := l.Binding.Link != nil && a.Index == int(l.Binding.Link.Index)
		return link.Type() != "macvlan" || !sameIndex && a.Alias != host.LinkAlias(l.ID) && a.Name != host.StagingName(l.ID)
	}), err
}

// Teardown deletes the interface. A namespace that is gone took its macvlans with it.
func (Transport) Teardown(_ context.Context, l lease.Lease) error {
	pod, err := openPod(l)
	if errors.Is(err, host.ErrNetnsGone) {
		return nil
	}
	if err != nil {
		return err
	}
	defer pod.Close()

	links, err := leased(pod, l)
	for _, link := range links {
		if delErr := pod.LinkDel(link); !errors.Is(delErr, unix.ENODEV) {
			err = errors.Join(err, delErr)
		}
	}
	if err == nil {
		links, err = leased(pod, l)
	}
	if err == nil && len(links) > 0 {
		return fmt.Errorf("%s is still in the pod after its deletion", links[0].Attrs().Name)
	}
	return err
}

// Fence can only try again: a pod may bring up a link that was merely set down.
func (t Transport) Fence(ctx context.Context, l lease.Lease) lease.Isolation {
	return lease.Isolation{CutOff: t.Teardown(ctx, l) == nil}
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
	pod, err := openPod(l)
	if err != nil {
		return err
	}
	defer pod.Close()
	links, err := leased(pod, l)
	if err == nil && len(links) == 0 {
		return errors.New("the interface is no longer in the pod")
	}
	return err
}
