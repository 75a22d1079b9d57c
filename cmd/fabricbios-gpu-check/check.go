package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"fabricbios.io/fabricbios/internal/compute"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	poll, patience = 10 * time.Millisecond, 40 * time.Second
	// The lease that is left to expire has a TTL of this much more than a workload takes to start.
	spareTTL = 2 * time.Second
)

// A check is one run of the program.
type check struct {
	*fabric
	gpu wire.Resource
	// pod is the cgroup that stands for one.
	pod      string
	duration time.Duration

	nvml nvml.Device
	// idle is the memory in use before any workload, and startUp the longest that one took to measure its speeds.
	idle    uint64
	startUp time.Duration
	results results
}

func (c *check) run(ctx context.Context, rounds int) (err error) {
	result := nvml.Init()
	if result == nvml.SUCCESS {
		c.nvml, result = nvml.DeviceGetHandleByUUID(c.gpu.ID.Name())
	}
	if result != nvml.SUCCESS {
		return fmt.Errorf("NVML: %w", result)
	}
	if c.idle, err = c.memoryInUse(); err != nil {
		return err
	}
	for range rounds {
		if err := c.withoutLease(ctx); err != nil {
			return fmt.Errorf("without a lease: %w", err)
		}
		if err := c.withLease(ctx, wire.Terms{TTL: wire.DefaultTTL}, c.byRevocation); err != nil {
			return fmt.Errorf("revocation: %w", err)
		}
	}
	fmt.Println("ok: each revocation ended the workload, gave its memory back, and kept a new one out")
	if err := c.withLease(ctx, wire.Terms{TTL: 2*c.startUp + spareTTL}, c.byExpiry); err != nil {
		return fmt.Errorf("expiry: %w", err)
	}
	fmt.Println("ok: so did an expiry")
	return nil
}

func (c *check) withoutLease(ctx context.Context) error {
	started := time.Now()
	w, err := c.startWorkload(ctx, "")
	if err != nil {
		return err
	}
	c.startUp = max(c.startUp, time.Since(started))
	c.results.unleased.add(w, started)
	return errors.Join(w.stop(), c.awaitMemory(ctx))
}

// An ending makes a lease end, and records how that went.
type ending func(context.Context, wire.Lease, *workload) error

func (c *check) withLease(ctx context.Context, terms wire.Terms, end ending) (err error) {
	terms.Size = c.gpu.Capacity
	token, err := c.mint(ctx, wire.LocalResource{Resource: c.gpu.ID, Terms: terms})
	if err != nil {
		return err
	}
	asked := time.Now()
	grant, err := control.Call(ctx, c.client, c.peer, wire.LeaseAlloc, wire.AllocRequest{Token: token, Params: wire.Params{Device: &wire.DeviceParams{Cgroup: c.pod}}})
	if err != nil {
		return err
	}
	c.results.alloc.since(asked)
	w, err := c.startWorkload(ctx, c.pod)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.stop()) }()
	c.results.leased.add(w, asked)
	if used, err := c.memoryInUse(); used < c.idle+compute.WorkloadSize {
		return errors.Join(fmt.Errorf("NVML does not show the workload's memory: %d bytes are in use, and %d were before", used, c.idle), err)
	}
	if err := end(ctx, grant.Lease, w); err != nil {
		return err
	}
	return errors.Join(c.awaitMemory(ctx), c.keptOut(ctx))
}

func (c *check) byRevocation(ctx context.Context, l wire.Lease, w *workload) error {
	asked := time.Now()
	if err := c.renew(ctx, l.ID); err != nil {
		return err
	}
	c.results.renew.since(asked)
	asked = time.Now()
	if err := c.revoke(ctx, l.ID); err != nil {
		return err
	}
	c.results.revoke.since(asked)
	return c.awaitEnd(ctx, l.ID, w)
}

func (c *check) byExpiry(ctx context.Context, l wire.Lease, w *workload) error {
	deadline := time.Now().Add(l.Terms.TTL) // The provider's is later by half a round trip.
	if err := c.renew(ctx, l.ID); err != nil {
		return err
	}
	pace.Sleep(ctx, time.Until(deadline))
	if err := c.awaitEnd(ctx, l.ID, w); err != nil {
		return err
	}
	c.results.expiry = w.last.At.Sub(deadline)
	return nil
}

// awaitEnd checks that the provider calls the lease ended, and that it killed the workload.
func (c *check) awaitEnd(ctx context.Context, id wire.LeaseID, w *workload) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var l wire.Lease
	err := pace.Poll(ctx, poll, func() (err error) {
		if l, err = c.lease(ctx, id); err == nil && l.State != wire.StateEnded && l.Fence == nil {
			err = fmt.Errorf("the lease is still %s", l.State)
		}
		return err
	})
	if err != nil {
		return err
	}
	ended := time.Now() // EndedAt is when the end began.
	if l.Fence != nil {
		return fmt.Errorf("the GPU was fenced: %s", l.Fence.Cause)
	}
	select {
	case <-ctx.Done():
		return errors.New("the workload outlived its lease")
	case <-w.ended:
	}
	if w.last.At.After(ended) {
		return fmt.Errorf("the workload ran a kernel %v after its lease had ended", w.last.At.Sub(ended))
	}
	return nil
}

// keptOut tries what a restarted container would.
func (c *check) keptOut(ctx context.Context) error {
	w, err := c.startWorkload(ctx, c.pod)
	if w == nil {
		return err
	}
	if err = w.stop(); !w.first.At.IsZero() {
		err = errors.Join(errors.New("a new process of the pod got at the GPU after its lease had ended"), err)
	}
	return err
}

func (c *check) awaitMemory(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return pace.Poll(ctx, poll, func() error {
		used, err := c.memoryInUse()
		if used >= c.idle+compute.WorkloadSize/2 { // The driver's own use varies a little.
			return fmt.Errorf("the memory is not back: %d bytes are in use, and %d were before", used, c.idle)
		}
		return err
	})
}

func (c *check) memoryInUse() (uint64, error) {
	memory, result := c.nvml.GetMemoryInfo()
	if result != nvml.SUCCESS {
		return 0, fmt.Errorf("NVML: read the use of memory: %w", result)
	}
	return memory.Used, nil
}
