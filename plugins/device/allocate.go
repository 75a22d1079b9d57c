package device

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// A container has its lease directories at KIND/NAME below this.
	containerDirs     = "/run/fabricbios"
	connectionManager = "/dev/infiniband/rdma_cm"
)

func (p *plugin) Allocate(_ context.Context, r *deviceplugin.AllocateRequest) (*deviceplugin.AllocateResponse, error) {
	s, class := p.stock.Load(), p.class(p.resource)
	units, why := p.units(s, p.resource)
	reply := new(deviceplugin.AllocateResponse)
	for _, request := range r.GetContainerRequests() {
		container := &deviceplugin.ContainerAllocateResponse{Envs: map[string]string{}}
		ids := slices.SortedFunc(slices.Values(request.GetDevicesIds()), byNumber)
		given := among(units, ids)
		var err error
		switch {
		case class.Kind == wire.KindVF:
			err = p.giveVFs(container, ids, s)
		case class.Kind != wire.KindNIC:
			err = p.giveDevices(container, class.Kind, ids)
		case len(given) < len(ids) || len(given) > 0 && given[0].device == "":
			err = fmt.Errorf("%s has no port for the units %q: %v", p.resource, ids, why) //nolint:errorlint // It may be nil.
		default:
			err = p.givePorts(container, class, given)
		}
		if err != nil {
			return nil, err
		}
		p.recent.add(container, given)
		reply.ContainerResponses = append(reply.ContainerResponses, container)
	}
	return reply, nil
}

// byNumber orders IDs that differ in a number.
func byNumber(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) }

// among returns the units that have the IDs, in their order.
func among(units []unit, ids []string) (found []unit) {
	for _, id := range ids {
		if i := slices.IndexFunc(units, func(u unit) bool { return u.id == id }); i >= 0 {
			found = append(found, units[i])
		}
	}
	return found
}

// givePorts gives a directory for each unit. The kubelet's checkpoint of the variables is our record of the ports.
func (m *manager) givePorts(container *deviceplugin.ContainerAllocateResponse, class Class, units []unit) error {
	var nodes, ports []string
	for _, u := range units {
		if _, err := m.giveDir(container, agentapi.RDMADirsVariable, string(wire.KindRDMA), u.id); err != nil {
			return err
		}
		nodes, ports = append(nodes, u.port.Node), append(ports, fmt.Sprint(u.port.Device, ":", u.port.Port))
	}
	container.Envs[agentapi.RDMAPortsVariable] = strings.Join(ports, ",")
	nodes = slices.Compact(slices.Sorted(slices.Values(nodes)))
	if _, err := os.Stat(connectionManager); err == nil && !class.Region {
		nodes = append(nodes, connectionManager)
	}
	for _, node := range nodes {
		container.Devices = append(container.Devices, &deviceplugin.DeviceSpec{HostPath: node, ContainerPath: node, Permissions: "rw"})
	}
	return nil
}

// giveDevices gives a directory for each GPU or slice, and the name of a CDI device. That is
// defined only once there is a lease, so the runtime starts no container without one.
func (m *manager) giveDevices(container *deviceplugin.ContainerAllocateResponse, kind wire.Kind, ids []string) error {
	variable := agentapi.CXLDirsVariable
	if kind == wire.KindGPU {
		// CUDA images set this to "all", for which NVIDIA's runtime would add every GPU.
		variable, container.Envs["NVIDIA_VISIBLE_DEVICES"] = agentapi.GPUDirsVariable, "void"
	}
	given := map[string]bool{}
	for _, id := range ids {
		if name := deviceName(id); !given[name] {
			dir, err := m.giveDir(container, variable, string(kind), name)
			if err != nil {
				return err
			}
			given[name], container.CdiDevices = true, append(container.CdiDevices, &deviceplugin.CDIDevice{Name: cdiName(dir)})
		}
	}
	return nil
}

// giveDir mounts a new directory, and lists it in a variable if given one. Its name on the host
// is random, so that no other pod is ever given it.
func (m *manager) giveDir(container *deviceplugin.ContainerAllocateResponse, variable, kind, name string) (string, error) {
	mount := &deviceplugin.Mount{HostPath: filepath.Join(m.Dir, rand.Text()), ContainerPath: filepath.Join(containerDirs, kind, name), ReadOnly: true}
	container.Mounts = append(container.Mounts, mount)
	if variable != "" {
		container.Envs[variable] = strings.TrimPrefix(container.GetEnvs()[variable]+":"+mount.GetContainerPath(), ":")
	}
	return mount.GetHostPath(), makeDir(mount.GetHostPath())
}
