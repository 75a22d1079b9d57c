// fabricbios-gpu-check tries GPU leases on a machine that has only NVIDIA's driver.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/internal/cli"
	"fabricbios.io/fabricbios/internal/glob"
)

type options struct {
	gpu, cgroups string
	rounds       int
	duration     time.Duration
}

func main() {
	var o options
	root := &cobra.Command{
		Use: "fabricbios-gpu-check", Args: cobra.NoArgs, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		Long: "fabricbios-gpu-check leases an idle NVIDIA GPU over QUIC, runs a CUDA workload on it, takes it back,\n" +
			"and prints latencies and throughput. It needs root. It changes no GPU setting and does no reset.",
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context()) },
	}
	root.Flags().StringVar(&o.gpu, "gpu", "*", "shell `pattern` for the GPU's UUID, PCI address or model")
	root.Flags().StringVar(&o.cgroups, "cgroups", "/sys/fs/cgroup", "`directory` of version 2 in which to make the workload's cgroup")
	root.Flags().IntVar(&o.rounds, "rounds", 5, "how often to measure, 1 to 100")
	root.Flags().DurationVar(&o.duration, "duration", time.Second, "how long to measure each throughput, 1ms to 1m")
	root.AddCommand(&cobra.Command{Use: workloadCommand, Hidden: true, Args: cobra.ExactArgs(1), RunE: func(_ *cobra.Command, args []string) error {
		duration, err := time.ParseDuration(args[0])
		if err != nil {
			return err
		}
		return work(duration)
	}})
	cli.Main(root)
}

func (o *options) run(ctx context.Context) (err error) {
	if o.rounds < 1 || o.rounds > 100 || o.duration < time.Millisecond || o.duration > time.Minute {
		return fmt.Errorf("--rounds is %d and --duration is %v; want 1 to 100, and 1ms to 1m", o.rounds, o.duration)
	}
	if err := glob.Validate("--gpu", []string{o.gpu}); err != nil {
		return err
	}
	f, err := startFabric(ctx, o.gpu)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.stop()) }()
	c := &check{fabric: f, duration: o.duration}
	if c.gpu, err = f.idleGPU(ctx); err != nil {
		return err
	}
	if c.pod, err = os.MkdirTemp(o.cgroups, "fabricbios-gpu-check-"); err != nil {
		return fmt.Errorf("make a cgroup, which needs root: %w", err)
	}
	defer func() { err = errors.Join(err, os.Remove(c.pod)) }()
	if !cgroup.CanCutOff(o.cgroups) {
		return fmt.Errorf("--cgroups is %q; want cgroups of version 2, on Linux 5.14 or later", o.cgroups)
	}
	fmt.Printf("%s: %s, %d MiB, %d SMs\n", c.gpu.ID.Name(), c.gpu.Device.Model, c.gpu.Capacity>>20, c.gpu.Device.ComputeUnits)
	if err := c.run(ctx, o.rounds); err != nil {
		return err
	}
	return c.results.print(os.Stdout)
}
