package kube

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/internal/unixsock"
)

const (
	socketPoll      = time.Second
	registerTimeout = 10 * time.Second
)

// ServeGRPC serves on a Unix socket until ctx ends, and logs each call that fails.
func ServeGRPC(ctx context.Context, socket string, log *slog.Logger, register func(*grpc.Server)) error {
	listener, err := unixsock.Listen(ctx, socket, 0o600)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnaryInterceptor(
		func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			reply, err := handler(ctx, request)
			if err != nil {
				log.Warn("call failed", "method", filepath.Base(info.FullMethod), "err", err)
			}
			return reply, err
		}))
	register(server)
	defer server.Stop()
	defer context.AfterFunc(ctx, server.Stop)()
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// A Kubelet is the kubelet of this node, by its root directory.
type Kubelet struct {
	Dir string
	Log *slog.Logger
}

// ServeCSI serves a CSI node plugin and tells the kubelet of it, until ctx ends.
// The kubelet finds the registration again by itself when it restarts.
func (k Kubelet) ServeCSI(ctx context.Context, driver string, register func(*grpc.Server)) error {
	socket := filepath.Join(k.Dir, "plugins_registry", driver+".sock")
	return ServeGRPC(ctx, socket, k.Log, func(server *grpc.Server) {
		register(server)
		registration.RegisterRegistrationServer(server, &csiRegistration{driver: driver, socket: socket, log: k.Log})
	})
}

type csiRegistration struct {
	registration.UnimplementedRegistrationServer
	driver, socket string
	log            *slog.Logger
}

func (r *csiRegistration) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: r.driver, Endpoint: r.socket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (r *csiRegistration) NotifyRegistrationStatus(_ context.Context, s *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	if s.GetPluginRegistered() {
		r.log.Info("registered with the kubelet", "driver", r.driver)
	} else {
		r.log.Error("the kubelet refused the CSI driver", "driver", r.driver, "err", s.GetError())
	}
	return &registration.RegistrationStatusResponse{}, nil
}

func (k Kubelet) devicePlugins(name string) string {
	return filepath.Join(k.Dir, "device-plugins", name)
}

// ServeDevicePlugin serves a device plugin until ctx ends. A starting kubelet
// deletes every plugin's socket, which is the cue to serve and register again.
func (k Kubelet) ServeDevicePlugin(ctx context.Context, resource string, plugin deviceplugin.DevicePluginServer) error {
	socket := k.devicePlugins("fabricbios-" + filepath.Base(resource) + ".sock")
	for ctx.Err() == nil {
		serving, stop := context.WithCancel(ctx)
		var watcher sync.WaitGroup
		err := ServeGRPC(serving, socket, k.Log, func(server *grpc.Server) {
			deviceplugin.RegisterDevicePluginServer(server, plugin)
			watcher.Go(func() {
				defer stop()
				k.stayRegistered(serving, socket, resource, plugin)
			})
		})
		stop()
		watcher.Wait()
		if err != nil {
			return err
		}
	}
	return nil
}

// stayRegistered returns when the socket is gone.
func (k Kubelet) stayRegistered(ctx context.Context, socket, resource string, plugin deviceplugin.DevicePluginServer) {
	for registered, warned := false, false; ; {
		if !registered {
			err := k.register(ctx, socket, resource, plugin)
			if registered = err == nil; registered {
				k.Log.Info("registered with the kubelet", "resource", resource)
			} else if !warned {
				k.Log.Warn("waiting for the kubelet", "resource", resource, "err", err)
				warned = true
			}
		}
		if _, err := os.Stat(socket); err != nil || !pace.Sleep(ctx, socketPoll) {
			return
		}
	}
}

func (k Kubelet) register(ctx context.Context, socket, resource string, plugin deviceplugin.DevicePluginServer) error {
	options, err := plugin.GetDevicePluginOptions(ctx, &deviceplugin.Empty{})
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("unix://"+k.devicePlugins("kubelet.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	request := &deviceplugin.RegisterRequest{Version: deviceplugin.Version, Endpoint: filepath.Base(socket), ResourceName: resource, Options: options}
	if _, err := deviceplugin.NewRegistrationClient(conn).Register(ctx, request); err != nil {
		return fmt.Errorf("register %s: %w", resource, err)
	}
	return nil
}
