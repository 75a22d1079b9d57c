package macvlan

import (
	"cmp"
	"math"
	"strings"

	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Inventory leaves out veths, of which a node has one for each pod. They can still be leased.
func (t Transport) Inventory() ([]wire.Resource, error) {
	links, err := host.Links()
	var parents []wire.Resource
	for _, link := range links {
		if link.Attrs().EncapType == "ether" && link.Type() != "veth" && link.Type() != "macvlan" && !isVF(link) {
			name := link.Attrs().Name
			parents = append(parents, resource(wire.KindMacvlan.Resource(name), t.capacity(name)))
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

func resource(id wire.ResourceID, capacity uint64) wire.Resource {
	return wire.Resource{ID: id, Type: wire.TypeNet, Shared: true, Capacity: capacity}
}

// Resolve implements lease.Transport. A parent of unknown capacity cannot be overbooked.
func (t Transport) Resolve(id wire.ResourceID) ([]wire.Resource, error) {
	var capacity uint64
	if name, inPod := parentName(id); !inPod {
		if _, err := findParent(id, nil); err != nil {
			return nil, err
		}
		capacity = t.capacity(name)
	}
	return []wire.Resource{resource(id, cmp.Or(capacity, math.MaxUint64))}, nil
}

// An interface name has no colon.
func parentName(id wire.ResourceID) (name string, inPod bool) {
	i := strings.LastIndexByte(id.Name(), ':')
	return id.Name()[i+1:], i >= 0
}

func findParent(id wire.ResourceID, pod *host.Netns) (netlink.Link, error) {
	name, inPod := parentName(id)
	if err := host.ValidateLinkName("master", name); err != nil {
		return nil, err
	}
	find := netlink.LinkByName
	if inPod {
		find = pod.LinkByName
	}
	parent, err := find(name)
	if err != nil {
		return nil, wire.Errorf(wire.NotFound, "master %q: %w", name, err)
	}
	if encapsulation := parent.Attrs().EncapType; encapsulation != "ether" {
		return nil, wire.Errorf(wire.Invalid, "master %q is a %s link; want Ethernet", name, encapsulation)
	}
	return parent, nil
}

func isMacvlan(link netlink.Link) bool { return link.Type() == "macvlan" || link.Type() == "macvtap" }

// lowerOf returns the link that a macvlan on a parent really has. The kernel does not nest macvlans.
func lowerOf(parent netlink.Link) uint32 {
	if isMacvlan(parent) {
		return uint32(parent.Attrs().ParentIndex)
	}
	return uint32(parent.Attrs().Index)
}
