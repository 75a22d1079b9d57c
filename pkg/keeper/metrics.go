package keeper

import (
	"math"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"fabricbios.io/fabricbios/internal/metrics"
)

type meter struct {
	renewal  prometheus.Histogram
	failures prometheus.Counter
}

func newMeter() meter {
	return meter{
		prometheus.NewHistogram(metrics.Latency("fabricbios_renew_seconds", "The round trip of a renewal that was answered.")),
		prometheus.NewCounter(prometheus.CounterOpts{Name: "fabricbios_renew_failures_total", Help: "Renewals that were not answered."}),
	}
}

// Metrics serves the keeper's metrics to Prometheus.
func (k *Keeper) Metrics() http.Handler {
	gauge := func(name, help string, value func() float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
	}
	return metrics.Handler(k.meter.renewal, k.meter.failures,
		gauge("fabricbios_held_leases_at_risk", "Held leases that are past half of their TTL and whose renewal has failed.", func() float64 { return float64(len(k.AtRisk())) }),
		gauge("fabricbios_held_lease_min_seconds_left", "How long the held lease that is nearest its end would last without a renewal.", k.leastLeft))
}

func (k *Keeper) leastLeft() float64 {
	k.mu.Lock()
	defer k.mu.Unlock()
	least := math.Inf(1)
	for _, e := range k.byKey {
		if e.expiry != nil {
			least = min(least, time.Until(e.lostAt).Seconds())
		}
	}
	return least
}

// A Risk is a lease that will be lost at a time, unless a renewal gets through.
type Risk struct {
	Holding
	LostAt time.Time
}

// AtRisk returns the leases that are past half of their TTL and whose last renewal failed.
func (k *Keeper) AtRisk() (risks []Risk) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, e := range k.byKey {
		if terms := e.Holding.Terms; e.expiry != nil && e.failing && time.Until(e.lostAt) < terms.TTL/2+terms.Grace {
			risks = append(risks, Risk{e.Holding, e.lostAt})
		}
	}
	return risks
}
