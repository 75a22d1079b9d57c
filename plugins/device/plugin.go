// Package device is the kubelet device plugin for leased RDMA memory.
//
// Allocate is told of no pod, may not fail, and is replayed at every container
// start, so it hands out only a device node and an empty directory. The lease is
// taken in PreStartContainer, which the kubelet retries. Nothing tells a plugin
// that a pod has ended, so a reconciler frees the leases.
package device

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"fabricbios.io/fabricbios/internal/keylock"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/kube"
)

const (
	containerDirs  = "/run/fabricbios/rdma"
	healthInterval = 10 * time.Second
)

// Config configures Run.
type Config struct {
	// Resources gives the number of units of each extended resource.
	Resources map[string]int
	// Dir holds the lease directories. It must have the same path on the host.
	Dir     string
	Ports   rdma.Ports
	Keeper  *keeper.Keeper
	Kubelet kube.Kubelet
	Pods    *kube.NodePods
	Log     *slog.Logger
}

// A manager is what the plugins of all resources share.
type manager struct {
	Config
	locks keylock.Locks
	dirs  *leaseDirs
}

// Run serves every resource until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	if err := os.MkdirAll(cfg.Dir, 0o700); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	m := &manager{Config: cfg, dirs: newLeaseDirs(cfg.Dir, cfg.Keeper, cfg.Log)}
	defer m.dirs.close()
	if err := m.dirs.resume(ctx); err != nil {
		return err
	}
	for resource := range cfg.Resources {
		group.Go(func() error {
			return cfg.Kubelet.ServeDevicePlugin(ctx, resource, &plugin{manager: m, resource: resource})
		})
	}
	m.reconcileUntil(ctx)
	return group.Wait()
}

type plugin struct {
	deviceplugin.UnimplementedDevicePluginServer
	*manager
	resource string
}

func (*plugin) GetDevicePluginOptions(context.Context, *deviceplugin.Empty) (*deviceplugin.DevicePluginOptions, error) {
	return &deviceplugin.DevicePluginOptions{PreStartRequired: true}, nil
}

// ListAndWatch offers the units while the node has an active RDMA port.
func (p *plugin) ListAndWatch(_ *deviceplugin.Empty, stream deviceplugin.DevicePlugin_ListAndWatchServer) error {
	for sent := ""; ; {
		health, log := deviceplugin.Healthy, p.Log
		if _, err := p.Ports.List(); err != nil {
			health, log = deviceplugin.Unhealthy, log.With("why", err)
		}
		if health != sent {
			log.Info("advertising", "resource", p.resource, "health", health)
			if err := stream.Send(p.units(health)); err != nil {
				return err
			}
			sent = health
		}
		if !pace.Sleep(stream.Context(), healthInterval) {
			return nil
		}
	}
}

func (p *plugin) units(health string) *deviceplugin.ListAndWatchResponse {
	reply := new(deviceplugin.ListAndWatchResponse)
	for i := range p.Resources[p.resource] {
		reply.Devices = append(reply.Devices, &deviceplugin.Device{ID: fmt.Sprintf("%s-%d", filepath.Base(p.resource), i), Health: health})
	}
	return reply
}

func (p *plugin) Allocate(_ context.Context, r *deviceplugin.AllocateRequest) (*deviceplugin.AllocateResponse, error) {
	ports, err := p.Ports.List()
	if err != nil {
		return nil, err
	}
	reply := new(deviceplugin.AllocateResponse)
	for _, request := range r.GetContainerRequests() {
		container := &deviceplugin.ContainerAllocateResponse{
			Devices: []*deviceplugin.DeviceSpec{{HostPath: ports[0].Node, ContainerPath: ports[0].Node, Permissions: "rw"}},
		}
		var dirs []string
		for _, unit := range slices.Sorted(slices.Values(request.GetDevicesIds())) {
			// The name is random, so that no other pod is ever given this directory.
			mount := &deviceplugin.Mount{HostPath: filepath.Join(p.Dir, rand.Text()), ContainerPath: filepath.Join(containerDirs, unit), ReadOnly: true}
			if err := makeDir(mount.GetHostPath()); err != nil {
				return nil, err
			}
			container.Mounts, dirs = append(container.Mounts, mount), append(dirs, mount.GetContainerPath())
		}
		container.Envs = map[string]string{agentapi.RDMADirsVariable: strings.Join(dirs, ":")}
		reply.ContainerResponses = append(reply.ContainerResponses, container)
	}
	return reply, nil
}

func (p *plugin) PreStartContainer(ctx context.Context, r *deviceplugin.PreStartContainerRequest) (*deviceplugin.PreStartContainerResponse, error) {
	claims, err := p.claims()
	if err != nil {
		return nil, err
	}
	for _, unit := range r.GetDevicesIds() {
		c, err := p.claimOn(claims, p.resource, unit)
		if err == nil {
			err = p.fulfil(ctx, c)
		}
		if err != nil {
			return nil, fmt.Errorf("lease %s: %w", p.resource, err)
		}
	}
	return &deviceplugin.PreStartContainerResponse{}, nil
}
