// Package device is the kubelet device plugin for RDMA, GPUs, CXL memory and VFs.
//
// Allocate is told of no pod, may not fail, and is replayed at every container
// start, so it hands out only names and an empty directory. The leases are taken in
// PreStartContainer, which the kubelet retries. Nothing tells a plugin that a pod
// has ended, so a reconciler frees them.
package device

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"fabricbios.io/fabricbios/internal/keylock"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Config configures Run.
type Config struct {
	// Classes are the extended resources, by name.
	Classes map[string]Class
	// Resources is short for Classes of RDMA with a region, and gives their units.
	Resources map[string]int
	// Dir holds the lease directories. It must have the same path on the host.
	Dir string
	// CDIDir is where the container runtime looks for devices. It defaults to /var/run/cdi.
	CDIDir string
	// DeviceInfoDir is where Multus looks for the descriptions of VFs. Empty means that none are written.
	DeviceInfoDir string
	// Cgroups is the root of the host's cgroups. Without it no device can be cut off, so
	// only classes with a region are offered, and their use of the NIC is not leased.
	Cgroups string
	Ports   rdma.Ports
	Keeper  *keeper.Keeper
	Kubelet kube.Kubelet
	Pods    *kube.NodePods
	Log     *slog.Logger
}

// A Class is an extended resource.
type Class struct {
	// Kind is wire.KindNIC, wire.KindGPU, wire.KindCXL or wire.KindVF. A class of VFs
	// also gives its terms to each pool of the provider's that has no class.
	Kind wire.Kind
	// Terms are those of the lease on the node's own device.
	Terms wire.Terms

	// The rest is for wire.KindNIC alone. Units is how many the node offers.
	Units int
	// Region says that the controller has a region for each unit.
	Region bool
	// Ports has shell patterns for DEVICE or DEVICE/PORT. Empty means the node's best
	// port if there is a region, and all of its ports if not.
	Ports []string
}

// A manager is what the plugins of all resources share.
type manager struct {
	Config
	stock  atomic.Pointer[stock]
	recent recentAllocations
	// locks are by pod UID.
	locks keylock.Locks
	dirs  *leaseDirs
}

func newManager(cfg Config) *manager {
	cfg.Classes = cfg.allClasses()
	m := &manager{Config: cfg, dirs: newLeaseDirs(cfg.Dir, cdiDir(cmp.Or(cfg.CDIDir, "/var/run/cdi")), cfg.Keeper, cfg.Log)}
	m.restock(nil)
	return m
}

// Run serves every resource until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	if err := os.MkdirAll(cfg.Dir, 0o700); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	m := newManager(cfg)
	defer m.dirs.close()
	if err := m.dirs.resume(ctx); err != nil {
		return err
	}
	group.Go(func() error {
		m.restockUntil(ctx)
		return nil
	})
	for resource := range m.Classes {
		group.Go(func() error {
			return cfg.Kubelet.ServeDevicePlugin(ctx, resource, &plugin{manager: m, resource: resource})
		})
	}
	group.Go(func() error { return m.servePools(ctx) })
	m.reconcileUntil(ctx)
	return group.Wait()
}

func (cfg Config) allClasses() map[string]Class {
	classes := map[string]Class{}
	terms, _ := wire.ParseTerms("", "") // The defaults are valid.
	for resource, units := range cfg.Resources {
		classes[resource] = Class{Kind: wire.KindNIC, Terms: terms, Units: units, Region: true}
	}
	maps.Copy(classes, cfg.Classes)
	return classes
}

type plugin struct {
	deviceplugin.UnimplementedDevicePluginServer
	*manager
	resource string
}

func (*plugin) GetDevicePluginOptions(context.Context, *deviceplugin.Empty) (*deviceplugin.DevicePluginOptions, error) {
	return &deviceplugin.DevicePluginOptions{PreStartRequired: true, GetPreferredAllocationAvailable: true}, nil
}

func (p *plugin) ListAndWatch(_ *deviceplugin.Empty, stream deviceplugin.DevicePlugin_ListAndWatchServer) error {
	var sent *deviceplugin.ListAndWatchResponse
	var said string
	for {
		s := p.stock.Load()
		units, why := p.units(s, p.resource)
		list, healthy := advertise(units)
		if changed := !proto.Equal(list, sent); changed || fmt.Sprint(why) != said {
			log := p.Log.With("resource", p.resource, "healthy", healthy, "units", len(units))
			if why != nil {
				log = log.With("why", why)
			}
			log.Info("advertising")
			if err := p.describeVFs(units); err != nil {
				log.Warn("cannot describe the VFs to Multus", "err", err)
			}
			if err := stream.Send(list); err != nil {
				return err
			}
			sent, said = list, fmt.Sprint(why)
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-s.outdated:
		}
	}
}

func advertise(units []unit) (list *deviceplugin.ListAndWatchResponse, healthy int) {
	list = new(deviceplugin.ListAndWatchResponse)
	for _, u := range units {
		d := &deviceplugin.Device{ID: u.id, Health: deviceplugin.Unhealthy}
		if u.healthy {
			d.Health = deviceplugin.Healthy
			healthy++
		}
		if u.place != nil && u.place.NUMA != nil {
			d.Topology = &deviceplugin.TopologyInfo{Nodes: []*deviceplugin.NUMANode{{ID: int64(*u.place.NUMA)}}}
		}
		list.Devices = append(list.Devices, d)
	}
	return list, healthy
}

func (p *plugin) PreStartContainer(ctx context.Context, r *deviceplugin.PreStartContainerRequest) (*deviceplugin.PreStartContainerResponse, error) {
	if err := p.preStart(ctx, r.GetDevicesIds()); err != nil {
		return nil, fmt.Errorf("lease %s: %w", p.resource, err)
	}
	return &deviceplugin.PreStartContainerResponse{}, nil
}

func (p *plugin) preStart(ctx context.Context, units []string) error {
	all, err := p.claims()
	if err != nil {
		return err
	}
	if p.class(p.resource).Kind == wire.KindVF && !slices.ContainsFunc(all, func(c claim) bool { return c.hasAny(units) }) {
		return nil // A network interface needs no more than its CNI lease.
	}
	starting, err := p.claimsOn(all, p.resource, units)
	if err != nil {
		return err
	}
	// The kubelet hands a unit on as soon as its pod is deleted, which we may not have seen yet.
	if err := p.releaseGone(ctx); err != nil {
		p.Log.Warn("cannot free the devices of ended pods yet", "err", err)
	}
	for _, c := range starting {
		if err := p.fulfil(ctx, c, all); err != nil {
			return err
		}
	}
	return nil
}
