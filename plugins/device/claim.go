package device

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

const keyPrefix = "device/"

// A claim is one lease directory that the kubelet gave to a container. A pod has one
// lease on a device, however many of its claims are on it, and one region for a unit.
type claim struct {
	podUID, resource, dir string
	device                wire.ResourceID
	// units are shares of the device, or the one unit of RDMA.
	units []string
	port  uint8
	// vfio is set if the device is a VF whose lease is ours, and not the CNI plugin's.
	vfio bool
}

func (c claim) hasAny(units []string) bool {
	return slices.ContainsFunc(c.units, func(u string) bool { return slices.Contains(units, u) })
}

func (c claim) deviceKey() string { return keyPrefix + c.podUID + "/" + string(c.device) }

func (c claim) regionKey() string { return keyPrefix + c.podUID + "/" + c.units[0] }

// keys returns those of the leases that a claim needs, its region's first.
func (m *manager) keys(c claim) (keys []string) {
	if m.Classes[c.resource].Region {
		keys = append(keys, c.regionKey())
	}
	if m.Cgroups != "" {
		keys = append(keys, c.deviceKey())
	}
	return keys
}

// claims returns what the kubelet has allocated, to ended pods too.
func (m *manager) claims() (claims []claim, _ error) {
	allocations, err := m.Kubelet.Allocations()
	for _, a := range allocations {
		for i, mount := range a.Reply.GetMounts() {
			if filepath.Dir(mount.GetHostPath()) != m.Dir {
				continue
			}
			c := claim{podUID: a.PodUID, resource: a.Resource, dir: mount.GetHostPath()}
			kind, name := wire.Kind(filepath.Base(filepath.Dir(mount.GetContainerPath()))), filepath.Base(mount.GetContainerPath())
			switch kind {
			case wire.KindRDMA:
				port := m.portGiven(a, i)
				c.device, c.port, c.units = wire.KindNIC.Resource(port.Device), port.Port, []string{name}
			case wire.KindVF, vfioDirs:
				address := strings.ReplaceAll(name, "-", ":")
				c.device, c.units, c.vfio = wire.KindVF.Resource(address), []string{address}, kind == vfioDirs
			default:
				c.device, c.units = kind.Resource(name), slices.DeleteFunc(slices.Clone(a.Units), func(u string) bool { return deviceName(u) != name })
			}
			claims = append(claims, c)
		}
	}
	return claims, err
}

// portGiven returns the port of an allocation's nth directory. An allocation that
// names no ports stands for the best one of its only device.
func (m *manager) portGiven(a kube.Allocation, n int) agentapi.RDMAPort {
	if ports := strings.FieldsFunc(a.Reply.GetEnvs()[agentapi.RDMAPortsVariable], func(r rune) bool { return r == ',' }); n < len(ports) {
		device, number, _ := strings.Cut(ports[n], ":")
		port, _ := strconv.ParseUint(number, 10, 8) // Port 0 is never active.
		return agentapi.RDMAPort{Device: device, Port: uint8(port)}
	}
	ports, nodes := m.stock.Load().ports, a.Reply.GetDevices()
	if i := slices.IndexFunc(ports, func(p rdma.Port) bool { return len(nodes) > 0 && p.Node == nodes[0].GetHostPath() }); i >= 0 {
		return ports[i].RDMAPort
	}
	return agentapi.RDMAPort{}
}

// live reports whether a claim's pod is known, and has not finished.
func (m *manager) live(c claim) bool {
	pod := m.Pods.Get(c.podUID)
	return pod != nil && !kube.Finished(pod)
}

// claimsOn returns the claims of the pod for which some units are being started.
func (m *manager) claimsOn(all []claim, resource string, units []string) (found []claim, _ error) {
	pods := map[string]bool{}
	for _, c := range all {
		if c.resource == resource && m.live(c) && c.hasAny(units) {
			found, pods[c.podUID] = append(found, c), true
		}
	}
	if len(pods) != 1 {
		return nil, fmt.Errorf("%d running pods that the agent knows of have the units %q; waiting for exactly one", len(pods), units)
	}
	return found, nil
}

// together returns the directories' names and the units of all of a pod's claims on a device.
func (c claim) together(all []claim) (marks, units []string) {
	for _, other := range all {
		if other.deviceKey() == c.deviceKey() {
			marks, units = append(marks, filepath.Base(other.dir)), append(units, other.units...)
		}
	}
	return marks, slices.Compact(slices.Sorted(slices.Values(units)))
}
