package main

import (
	"context"
	"strconv"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/stats"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

const loadSpan = 3 * time.Second

// Each row has the same by-hand baseline.
type steady struct {
	Throughput row `json:"throughput"`
	Stopped    row `json:"throughputWhileStopped"`
	Noise      row `json:"throughputByHandAgain"`
	Latency    row `json:"latency"`
	CPU        row `json:"cpu"`
}

type trial struct{ mebibytes, latency, cpu float64 }

// busy returns the milliseconds for which this machine's cores have not been idle.
func busy() (total float64) {
	const idle, iowait, steal, tick = 4, 5, 8, 10
	for i, field := range strings.Fields(get(host.ReadAttr("/proc/stat")))[:steal] {
		if i > 0 && i != idle && i != iowait {
			total += tick * get(strconv.ParseFloat(field, 64))
		}
	}
	return total
}

func (h *holder) try(p path) trial {
	both := func() (there float64) {
		must(h.peer.Call("Peer.Busy", 0, &there))
		return there + busy()
	}
	var took []time.Duration
	for range 100 {
		took = append(took, timeOf(func() { _ = p.op() })) // One that was lost counts with its timeout.
	}
	before, rate := both(), p.load()/(1<<20)
	return trial{rate, milliseconds(stats.Quantile(took, 0.5)), (both() - before) / (rate * loadSpan.Seconds())}
}

// signalAll stops or continues every daemon of ours, on both nodes.
func (h *holder) signalAll(name string) {
	h.there("pkill -" + name + " '^fabricbios'")
	shell("pkill -" + name + " '^fabricbios'")
}

func (h *holder) steady(ctx context.Context, t transport) steady {
	rate := row{Unit: "MiB/s", Baseline: "by hand"}
	s := steady{rate, rate, rate, row{Unit: "ms", Baseline: "by hand"}, row{Unit: "ms/MiB", Baseline: "by hand"}}
	for round := range *rounds {
		const baseline, again, leased, stopped, arms = 0, 1, 2, 3, 4
		var trials [arms]trial
		for turn := range arms {
			arm := (round + turn) % arms
			if arm == baseline || arm == again {
				p := t.byHand(ctx)
				await(ctx, p.op)
				trials[arm] = h.try(p)
				p.close()
				continue
			}
			l := h.lease(ctx, t, wire.Terms{TTL: time.Minute})
			func() {
				if arm == stopped {
					defer h.signalAll("CONT")
					h.signalAll("STOP")
				}
				trials[arm] = h.try(l.path)
			}()
			l.close()
			l.revoke(ctx)
		}
		s.Throughput.add(trials[leased].mebibytes, trials[baseline].mebibytes)
		s.Stopped.add(trials[stopped].mebibytes, trials[baseline].mebibytes)
		s.Noise.add(trials[again].mebibytes, trials[baseline].mebibytes)
		s.Latency.add(trials[leased].latency, trials[baseline].latency)
		s.CPU.add(trials[leased].cpu, trials[baseline].cpu)
	}
	return s
}

// repeat is a load that moves some bytes at a time.
func repeat(bytes int, move func() error) float64 {
	start, moved := time.Now(), 0
	for ; time.Since(start) < loadSpan; moved += bytes {
		must(move())
	}
	return float64(moved) / time.Since(start).Seconds()
}
