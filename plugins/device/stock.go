package device

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/glob"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/wire"
)

const restockInterval, restockTimeout = 5 * time.Second, 15 * time.Second

var (
	errNoCgroups = errors.New("a device can be taken back only with cgroups of version 2, on Linux 5.14 or later")
	errNotListed = errors.New("this node's provider has not listed its devices yet")
)

// A stock is what the node had at one moment.
type stock struct {
	// resources are the provider's, as it last listed them. They are nil until it has.
	resources []wire.Resource
	ports     []rdma.Port
	noPorts   error
	// outdated is closed when there is a newer stock.
	outdated chan struct{}
}

func (m *manager) restockUntil(ctx context.Context) {
	for answered := true; ; {
		asking, cancel := context.WithTimeout(ctx, restockTimeout)
		resources, err := m.Keeper.LocalResources(asking)
		cancel()
		if err != nil {
			// The devices are still there while their provider restarts.
			if resources = m.stock.Load().resources; answered && ctx.Err() == nil {
				m.Log.Warn("this node's provider does not list its devices", "err", err)
			}
		}
		answered = err == nil
		if m.restock(resources); !pace.Sleep(ctx, restockInterval) {
			return
		}
	}
}

func (m *manager) restock(resources []wire.Resource) {
	s := &stock{resources: resources, outdated: make(chan struct{})}
	s.ports, s.noPorts = m.Ports.All()
	if old := m.stock.Swap(s); old != nil {
		close(old.outdated)
	}
}

func (s *stock) resource(id wire.ResourceID) wire.Resource {
	if i := slices.IndexFunc(s.resources, func(r wire.Resource) bool { return r.ID == id }); i >= 0 {
		return s.resources[i]
	}
	return wire.Resource{ID: id}
}

// A unit is what the kubelet counts as one device.
type unit struct {
	id      string
	healthy bool
	device  wire.ResourceID
	place   *wire.Device
	// port is set for RDMA.
	port rdma.Port
	vf   *wire.VF
}

// units returns those of an extended resource, and why there are not more that are healthy.
func (m *manager) units(s *stock, resource string) (units []unit, why error) {
	class := m.class(resource)
	if class.Kind == wire.KindVF {
		return s.vfUnits(path.Base(resource), m.Cgroups != "")
	}
	if m.Cgroups == "" && !class.Region {
		return nil, errNoCgroups
	}
	if class.Kind == wire.KindNIC {
		return s.rdmaUnits(path.Base(resource), class)
	}
	if s.resources == nil {
		return nil, errNotListed
	}
	for _, r := range s.resources {
		if r.ID.Kind() != class.Kind {
			continue
		}
		unfit := unfitness(r)
		if why = errors.Join(why, unfit); r.Device == nil {
			continue
		}
		for share := range r.Device.Shares {
			units = append(units, unit{id: fmt.Sprint(r.ID.Name(), "@", share), healthy: unfit == nil, device: r.ID, place: r.Device})
		}
	}
	return units, why
}

// deviceName returns the GPU or the slice that a unit is a share of.
func deviceName(unit string) string {
	name, _, _ := strings.Cut(unit, "@")
	return name
}

// unfitness says why a resource should be given to no more pods. Its own lease is no reason.
func unfitness(r wire.Resource) error {
	switch {
	case r.Fence != nil:
		return fmt.Errorf("%s is fenced: %s", r.ID, r.Fence.Cause)
	case r.Cordoned || r.Unavailable != "" && r.Leases == 0:
		return fmt.Errorf("%s: %s", r.ID, r.Unavailable)
	default:
		return nil
	}
}

// rdmaUnits deals a class's units out to its ports in turn.
func (s *stock) rdmaUnits(name string, class Class) (units []unit, why error) {
	ports, why := s.portsOf(class)
	for i := range class.Units {
		u := unit{id: fmt.Sprint(name, "-", i)}
		if len(ports) > 0 {
			u.port = ports[i%len(ports)]
			nic := s.resource(wire.KindNIC.Resource(u.port.Device))
			unfit := unfitness(nic)
			if u.device, u.place, u.healthy = nic.ID, nic.Device, unfit == nil; i < len(ports) {
				why = errors.Join(why, unfit)
			}
		}
		units = append(units, u)
	}
	return units, why
}

func (s *stock) portsOf(class Class) ([]rdma.Port, error) {
	switch {
	case s.noPorts != nil || len(class.Ports) == 0 && !class.Region:
		return s.ports, s.noPorts
	case len(class.Ports) == 0:
		return s.ports[:1], nil
	}
	ports := slices.DeleteFunc(slices.Clone(s.ports), func(p rdma.Port) bool {
		return !glob.Any(class.Ports, p.Device, fmt.Sprint(p.Device, "/", p.Port))
	})
	if len(ports) == 0 {
		return nil, fmt.Errorf("no active RDMA port matches %q", class.Ports)
	}
	return ports, nil
}
