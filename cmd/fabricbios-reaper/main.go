// fabricbios-reaper cuts off overdue leases while fabricbiosd is dead or frozen.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/cli"
	"fabricbios.io/fabricbios/internal/reaper"
	"fabricbios.io/fabricbios/pkg/dataplane/cxl"
	"fabricbios.io/fabricbios/pkg/dataplane/gpu"
	"fabricbios.io/fabricbios/pkg/dataplane/macvlan"
	"fabricbios.io/fabricbios/pkg/dataplane/nvmeof"
	"fabricbios.io/fabricbios/pkg/dataplane/rdma"
	"fabricbios.io/fabricbios/pkg/dataplane/sriov"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

const helperCommand = "nvmet-helper"

type options struct {
	stateDir, runDir, watchdog string
	margin                     time.Duration
}

// The main thread must stay in the host's network namespace, whichever others enter a pod's.
func init() { runtime.LockOSThread() }

func main() {
	var o options
	root := cli.Daemon("fabricbios-reaper", "fabricbios-reaper cuts off this machine's overdue leases while fabricbiosd is dead\nor frozen. It grants nothing, and opens no socket to the network.", o.run)
	flags := root.Flags()
	flags.StringVar(&o.stateDir, "state-dir", "/var/lib/fabricbios/provider", "that `directory` of fabricbiosd")
	flags.StringVar(&o.runDir, "run-dir", "", "that `directory` of fabricbiosd (default: --state-dir)")
	flags.DurationVar(&o.margin, "margin", 15*time.Second, "how long past its deadline and grace a lease is left to fabricbiosd")
	flags.StringVar(&o.watchdog, "watchdog", "", "watchdog `device` to feed, which then resets the machine if a lease cannot be cut off")
	root.AddCommand(&cobra.Command{Use: helperCommand, Hidden: true, RunE: func(cmd *cobra.Command, _ []string) error {
		return nvmeof.RunHelper(cmd.InOrStdin(), cmd.OutOrStdout())
	}})
	cli.Main(root)
}

func fencers() map[wire.Kind]reaper.Fencer {
	regions := rdma.Owners{Ports: rdma.Ports{Sysfs: "/sys"}}
	return map[wire.Kind]reaper.Fencer{
		wire.KindVolume:    nvmeof.NewTarget(nvmeof.TargetConfig{Helper: []string{"/proc/self/exe", helperCommand}}),
		wire.KindRDMA:      regions,
		wire.KindGPUDirect: regions,
		wire.KindNIC:       rdma.NICs{},
		wire.KindVF:        sriov.Transport{},
		wire.KindMacvlan:   macvlan.New(nil),
		wire.KindGPU:       gpu.Tenants{},
		wire.KindCXL:       new(cxl.Transport),
	}
}

func (o *options) run(ctx context.Context, log *slog.Logger) (err error) {
	switch {
	case o.stateDir == "":
		return errors.New("--state-dir is empty; want a directory")
	case o.margin < time.Second || o.margin > time.Hour:
		return fmt.Errorf("--margin is %v; want 1s to 1h", o.margin)
	}
	cfg := reaper.Config{StateDir: o.stateDir, RunDir: cmp.Or(o.runDir, o.stateDir), Margin: o.margin, Fencers: fencers, Log: log}
	if cfg.Clock, err = host.NewClock(); err != nil {
		return err
	}
	log.Info("watching", "ledger", cfg.RunDir, "margin", o.margin, "watchdog", o.watchdog)
	if o.watchdog == "" {
		return reaper.Run(ctx, cfg)
	}
	return runWithWatchdog(ctx, cfg, o.watchdog)
}

// runWithWatchdog disarms the device when it is told to stop. Any other end leaves it armed.
func runWithWatchdog(ctx context.Context, cfg reaper.Config, path string) error {
	device, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return fmt.Errorf("--watchdog: %w", err)
	}
	defer device.Close()
	cfg.Feed = func() error { return unix.IoctlWatchdogKeepalive(int(device.Fd())) }
	if err := reaper.Run(ctx, cfg); err != nil {
		return fmt.Errorf("--watchdog %s: %w", path, err)
	}
	_, err = device.WriteString("V")
	return err
}
