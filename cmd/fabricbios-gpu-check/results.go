package main

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"
)

// samples are seconds, or bytes a second.
type samples []float64

func (s *samples) since(start time.Time) { *s = append(*s, time.Since(start).Seconds()) }

func (s samples) median() float64 {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[len(s)/2] + sorted[(len(s)-1)/2]) / 2
}

// runs are those of the workload. firstIO is the time until it had written to the GPU.
type runs struct{ firstIO, kernel, upload samples }

func (r *runs) add(w *workload, started time.Time) {
	r.firstIO = append(r.firstIO, w.first.At.Sub(started).Seconds())
	r.kernel, r.upload = append(r.kernel, w.measured.Kernel), append(r.upload, w.measured.Upload)
}

type results struct {
	leased, unleased     runs
	alloc, renew, revoke samples
	// expiry is from the deadline to the last kernel that finished.
	expiry time.Duration
}

func (r results) print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	latency := func(name string, s samples) {
		fmt.Fprintf(table, "%s\t%.2f ms\t%.2f ms\n", name, s.median()*1e3, slices.Max(s)*1e3)
	}
	throughput := func(name string, with, without samples) {
		fmt.Fprintf(table, "%s\t%.2f GB/s\t%.2f GB/s\t%.3f\n", name, with.median()/1e9, without.median()/1e9, with.median()/without.median())
	}
	fmt.Fprintln(table, "\nLATENCY\tMEDIAN\tWORST")
	latency("bind, to the first I/O", r.leased.firstIO)
	latency("  LEASE_ALLOC alone", r.alloc)
	latency("  the first I/O without a lease", r.unleased.firstIO)
	latency("renew", r.renew)
	latency("revoke, to the verified teardown", r.revoke)
	latency("expiry, to the last I/O (no grace)", samples{r.expiry.Seconds()})
	fmt.Fprintln(table, "\nTHROUGHPUT\tLEASED\tNOT LEASED\tRATIO")
	throughput("kernel", r.leased.kernel, r.unleased.kernel)
	throughput("copy from the host", r.leased.upload, r.unleased.upload)
	return table.Flush()
}
