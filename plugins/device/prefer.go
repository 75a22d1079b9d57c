package device

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"fabricbios.io/fabricbios/internal/topology"
	"fabricbios.io/fabricbios/pkg/wire"
)

// admissionTime is far longer than the kubelet takes over one container's resources.
const admissionTime = 10 * time.Second

// recentAllocations tell what the container that is being admitted has so far. The
// kubelet allocates one container at a time, and writes its checkpoint after each.
type recentAllocations struct {
	mu   sync.Mutex
	list []allocation
}

type allocation struct {
	at    time.Time
	dir   string
	units []unit
}

func (a allocation) stale() bool { return time.Since(a.at) > admissionTime }

func (r *recentAllocations) add(container *deviceplugin.ContainerAllocateResponse, units []unit) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.list = slices.DeleteFunc(r.list, allocation.stale); len(units) > 0 && len(container.GetMounts()) > 0 {
		r.list = append(r.list, allocation{time.Now(), container.GetMounts()[0].GetHostPath(), units})
	}
}

// unrecorded returns the units that are in none of the checkpoint's claims yet.
func (r *recentAllocations) unrecorded(all []claim) (units []unit) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, a := range r.list {
		if !a.stale() && !slices.ContainsFunc(all, func(c claim) bool { return c.dir == a.dir }) {
			units = append(units, a.units...)
		}
	}
	return units
}

func (p *plugin) GetPreferredAllocation(_ context.Context, r *deviceplugin.PreferredAllocationRequest) (*deviceplugin.PreferredAllocationResponse, error) {
	s := p.stock.Load()
	units, _ := p.units(s, p.resource)
	anchors := p.anchors(s)
	reply := new(deviceplugin.PreferredAllocationResponse)
	for _, request := range r.GetContainerRequests() {
		free := among(units, slices.SortedFunc(slices.Values(request.GetAvailableDeviceIDs()), byNumber))
		container := new(deviceplugin.ContainerPreferredAllocationResponse)
		for _, u := range choose(free, among(units, request.GetMustIncludeDeviceIDs()), int(request.GetAllocationSize()), anchors) {
			container.DeviceIDs = append(container.DeviceIDs, u.id)
		}
		reply.ContainerResponses = append(reply.ContainerResponses, container)
	}
	return reply, nil
}

// anchors returns one unit of each device that the container's new ones should be near.
// The kubelet takes its resources in any order, so a NIC that comes first goes by the free GPUs.
func (p *plugin) anchors(s *stock) []unit {
	all, _ := p.claims() // An error would fail the pod, and all of this is only a preference.
	anchors := p.recent.unrecorded(all)
	if len(anchors) == 0 && p.Classes[p.resource].Kind == wire.KindNIC {
		for resource, class := range p.Classes {
			if class.Kind == wire.KindGPU {
				anchors, _ = p.units(s, resource)
			}
		}
		anchors = slices.DeleteFunc(anchors, func(u unit) bool {
			return !u.healthy || slices.ContainsFunc(all, func(c claim) bool { return slices.Contains(c.units, u.id) && p.live(c) })
		})
	}
	return slices.CompactFunc(anchors, func(a, b unit) bool { return a.device == b.device })
}

// choose adds free units to those that are chosen already, each near the next anchor.
// It spreads RDMA over the ports, and keeps shares on as few devices as it can.
func choose(free, chosen []unit, size int, anchors []unit) []unit {
	for len(chosen) < size {
		free = slices.DeleteFunc(free, func(u unit) bool { return slices.ContainsFunc(chosen, func(c unit) bool { return c.id == u.id }) })
		if len(free) == 0 {
			break
		}
		var anchor unit
		if len(anchors) > 0 {
			anchor = anchors[len(chosen)%len(anchors)]
		} else if len(chosen) > 0 {
			anchor = chosen[0]
		}
		left, taken, wanted := tally(free), tally(chosen), size-len(chosen)
		chosen = append(chosen, slices.MaxFunc(free, func(a, b unit) int {
			nearer := topology.Nearness(a.place, anchor.place) - topology.Nearness(b.place, anchor.place)
			x, y := a.hardware(), b.hardware()
			if a.device.Kind() == wire.KindNIC {
				return cmp.Or(taken[y]-taken[x], nearer, left[x]-left[y])
			}
			return cmp.Or(taken[x]-taken[y], min(left[x], wanted)-min(left[y], wanted), nearer, left[y]-left[x])
		}))
	}
	return chosen
}

// A hardware is a device, or one port of it.
type hardware struct {
	device wire.ResourceID
	port   uint8
}

func (u unit) hardware() hardware { return hardware{u.device, u.port.Port} }

func tally(units []unit) map[hardware]int {
	counts := map[hardware]int{}
	for _, u := range units {
		counts[u.hardware()]++
	}
	return counts
}
