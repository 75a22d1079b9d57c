package ctl

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/internal/stats"
	"fabricbios.io/fabricbios/pkg/capability"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	maxSamples = 1000
	// probeTTL ends a lease that an interrupted run has left.
	probeTTL   = time.Minute
	expiryPoll = 50 * time.Millisecond
)

type latencyView struct {
	Provider  string  `json:"provider"`
	Operation string  `json:"operation"`
	Samples   int     `json:"samples"`
	P50       float64 `json:"p50Seconds"`
	P99       float64 `json:"p99Seconds"`
}

func (o *options) benchCommand() *cobra.Command {
	var samples int
	cmd := o.command("bench", "Time grants, renewals, revocations and expiry at each provider, with leases on nothing", func(f *fabric, ctx context.Context, _ []string) error {
		if samples < 1 || samples > maxSamples {
			return fmt.Errorf("--samples is %d; want 1 to %d", samples, maxSamples)
		}
		views, err := gather(f, func(p wire.Provider) ([]latencyView, error) {
			return (&bench{f, p, map[string][]time.Duration{}}).run(ctx, samples)
		})
		rows := [][]string{{"PROVIDER", "OPERATION", "SAMPLES", "P50", "P99"}}
		for _, v := range views {
			rows = append(rows, []string{v.Provider, v.Operation, strconv.Itoa(v.Samples), fmt.Sprintf("%.2f ms", v.P50*1000), fmt.Sprintf("%.2f ms", v.P99*1000)})
		}
		return errors.Join(f.show(views, rows...), err)
	})
	cmd.Flags().IntVar(&samples, "samples", 100, "how often to time each operation")
	return cmd
}

type bench struct {
	*fabric
	provider wire.Provider
	samples  map[string][]time.Duration
}

func (b *bench) run(ctx context.Context, samples int) (views []latencyView, err error) {
	_, err = control.Call(ctx, b.client, control.ProviderPeer(b.provider), wire.ProbeRenew, wire.RenewRequest{}) // For the handshake.
	var expiring []wire.LeaseID
	for n := 0; n < samples && err == nil; n++ {
		err = b.cycle(ctx)
	}
	for n := 0; n < samples && err == nil; n++ {
		expiring = append(expiring, wire.NewLeaseID())
		_, err = control.Call(ctx, b.client, control.ProviderPeer(b.provider), wire.ProbeAlloc, wire.ProbeRequest{Lease: expiring[n], TTL: wire.MinTTL})
	}
	for n := 0; n < samples && err == nil; n++ {
		err = pace.Poll(ctx, expiryPoll, func() error { return b.noteExpiry(ctx, expiring[n]) })
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", b.provider.Name, err)
	}
	for _, operation := range []string{"grant", "renew", "revoke", "expiry-lag"} {
		took := b.samples[operation]
		views = append(views, latencyView{b.provider.Name, operation, len(took), stats.Quantile(took, 0.5).Seconds(), stats.Quantile(took, 0.99).Seconds()})
	}
	return views, nil
}

func timed[Request, Reply any](ctx context.Context, b *bench, name string, op wire.Operation[Request, Reply], request Request) (Reply, error) {
	start := time.Now()
	reply, err := control.Call(ctx, b.client, control.ProviderPeer(b.provider), op, request)
	b.samples[name] = append(b.samples[name], time.Since(start))
	return reply, err
}

func (b *bench) cycle(ctx context.Context) error {
	id := wire.NewLeaseID()
	revocation, err := capability.Revoke(b.self, b.provider.Name, id, "fabricctl bench")
	if err != nil {
		return err
	}
	if _, err := timed(ctx, b, "grant", wire.ProbeAlloc, wire.ProbeRequest{Lease: id, TTL: probeTTL}); err != nil {
		return err
	}
	renewed, err := timed(ctx, b, "renew", wire.ProbeRenew, wire.RenewRequest{Leases: []wire.LeaseID{id}})
	if err == nil && (len(renewed.Results) != 1 || renewed.Results[0].Status != wire.OK) {
		err = fmt.Errorf("a renewal was refused: %v", renewed.Results)
	}
	if err == nil {
		_, err = timed(ctx, b, "revoke", wire.RevokeBroadcast, revocation)
	}
	return err
}

// noteExpiry goes by the provider's clock alone.
func (b *bench) noteExpiry(ctx context.Context, id wire.LeaseID) error {
	return control.Stream(ctx, b.client, control.ProviderPeer(b.provider), wire.LeaseQuery, wire.QueryRequest{Lease: &id}, func(page wire.Leases) error {
		if len(page.Leases) != 1 || page.Leases[0].Reason != wire.ReasonExpired {
			return fmt.Errorf("lease %s has not expired", id)
		}
		b.samples["expiry-lag"] = append(b.samples["expiry-lag"], page.Leases[0].EndedAt.Sub(page.Leases[0].ExpiresAt))
		return nil
	})
}
