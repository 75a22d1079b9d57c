// fabricbios-controller issues certificates and tokens, provisions volumes, and acts on pods that lost a lease.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"fabricbios.io/fabricbios/internal/cli"
	"fabricbios.io/fabricbios/internal/config"
	"fabricbios.io/fabricbios/internal/statedir"
	"fabricbios.io/fabricbios/internal/version"
	"fabricbios.io/fabricbios/pkg/controller"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
	"fabricbios.io/fabricbios/plugins/csi"
)

type options struct {
	listen, namespace, kubeconfig, classes, stateDir, csiSocket string
	failoverDelay                                               time.Duration
}

func main() {
	var o options
	root := cli.Daemon("fabricbios-controller", "fabricbios-controller issues certificates and tokens, provisions volumes,\nand acts on pods that lost a lease.", o.run)
	flags := root.Flags()
	flags.StringVar(&o.listen, "listen", ":7412", "UDP `HOST:PORT` to serve on")
	flags.StringVar(&o.namespace, "namespace", "fabricbios", "`namespace` of the CA and of the daemons' service accounts")
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: the pod's service account)")
	flags.StringVar(&o.classes, "classes", "", "YAML `file` of device classes")
	flags.StringVar(&o.stateDir, "state-dir", string(statedir.Default), "`directory` in which to leave fabricctl its identity")
	flags.StringVar(&o.csiSocket, "csi-socket", "/csi/csi.sock", "`path` of the socket for the CSI sidecars")
	flags.DurationVar(&o.failoverDelay, "failover-delay", 6*time.Second, "how long a silent node stays NotReady before its pods fail over")
	cli.Main(root)
}

func (o *options) run(ctx context.Context, log *slog.Logger) error {
	cfg, err := o.config(ctx, log)
	if err != nil {
		return err
	}
	c, err := controller.New(ctx, cfg)
	if err != nil {
		return err
	}
	log.Info("serving", "address", o.listen)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return c.Run(ctx) })
	group.Go(func() error { return statedir.Dir(o.stateDir).Publish(ctx, cfg.CA, c.Peer(), log) })
	group.Go(func() error {
		return kube.ServeGRPC(ctx, o.csiSocket, log, func(server *grpc.Server) { csi.RegisterController(server, c, version.String()) })
	})
	return group.Wait()
}

func (o *options) config(ctx context.Context, log *slog.Logger) (controller.Config, error) {
	cfg := controller.Config{
		Namespace: o.namespace, Address: o.listen, Driver: csi.DriverName, Log: log, FailoverDelay: o.failoverDelay,
		Classes: map[string]wire.Terms{}, Placements: map[string]controller.Placement{},
		Accounts: map[string]identity.Role{"fabricbios-provider": identity.Provider, "fabricbios-agent": identity.Agent},
	}
	if o.failoverDelay < time.Second || o.failoverDelay > time.Hour {
		return cfg, fmt.Errorf("--failover-delay is %v; want 1s to 1h", o.failoverDelay)
	}
	classes, err := config.LoadClasses(o.classes)
	if err = errors.Join(err, cli.CheckAddress("listen", o.listen), wire.ValidateLabel("--namespace", o.namespace)); err != nil {
		return cfg, err
	}
	for _, class := range classes {
		if class.Region != "" {
			cfg.Classes[class.Resource] = class.Terms
			cfg.Placements[class.Resource] = controller.Placement{Kind: class.Region, Pool: class.Pool}
		}
	}
	if cfg.Kube, err = kube.NewClient(o.kubeconfig); err != nil {
		return cfg, err
	}
	if cfg.Dynamic, err = kube.NewDynamicClient(o.kubeconfig); err != nil {
		return cfg, err
	}
	cfg.CA, err = controller.EnsureCA(ctx, cfg.Kube, o.namespace)
	return cfg, err
}
