package main

import (
	"context"
	"crypto/tls"
	"io"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/quic-go/quic-go"

	"fabricbios.io/fabricbios/internal/stats"
	"fabricbios.io/fabricbios/pkg/wire"
)

// versusEtcd takes turns, each with a fresh server.
func (f *fabric) versusEtcd(ctx context.Context, r row, ours func(*site) float64, theirs func(*etcd) float64) []row {
	for range *rounds {
		s := f.newSite(f.scratch(), 1)
		r.Samples = append(r.Samples, ours(s))
		s.close()
		e := f.newEtcd(ctx)
		r.Baselines = append(r.Baselines, theirs(e))
		e.close()
	}
	r.Baseline = "etcd"
	return []row{r}
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func grants(ctx context.Context, f *fabric) []row {
	const n = 20000
	return f.versusEtcd(ctx, row{Measure: "Durable grants, 64 callers", Unit: "/s", AtLeast: 1.5}, func(s *site) float64 {
		_, took := s.grant(ctx, n, time.Hour)
		return n / took.Seconds()
	}, func(e *etcd) float64 {
		return n / parallel(callers, n, func(i int) { e.alloc(ctx, i, time.Hour) }).Seconds()
	})
}

func renewals(ctx context.Context, f *fabric) []row {
	const n, times = 8000, 25
	return f.versusEtcd(ctx, row{Measure: "Renewals, in batches of 1,000", Unit: "/s", AtLeast: 5}, func(s *site) float64 {
		ids, _ := s.grant(ctx, n, time.Hour)
		return n * times / s.renewAll(ctx, ids, times).Seconds()
	}, func(e *etcd) float64 {
		parallel(callers, n, func(i int) { e.alloc(ctx, i, time.Hour) })
		return n * times / e.renewAll(ctx, n, times).Seconds()
	})
}

func renewal(ctx context.Context, f *fabric) []row {
	r := row{Measure: "One renewal, p50", Unit: "ms", Baseline: "QUIC echo", AtMost: 1.5}
	for range *rounds {
		s := f.newSite(f.scratch(), 1)
		ids, _ := s.grant(ctx, 1, time.Hour)
		conn := get(quic.DialAddr(ctx, s.echo, &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"echo"}}, nil))
		var ours, bare []time.Duration
		for range 5000 {
			ours = append(ours, timeOf(func() { s.renew(ctx, 0, ids[0]) }))
			bare = append(bare, timeOf(func() {
				stream := get(conn.OpenStreamSync(ctx))
				get(stream.Write(make([]byte, 32)))
				must(stream.Close())
				get(io.ReadAll(stream))
			}))
		}
		r.add(milliseconds(stats.Quantile(ours, 0.5)), milliseconds(stats.Quantile(bare, 0.5)))
		must(conn.CloseWithError(0, ""))
		s.close()
	}
	return []row{r}
}

// Both sides are timed from one TTL after the request was sent, until a watcher hears of the end.
func lateness(ctx context.Context, f *fabric) []row {
	const n, ttl, gap = 300, 3 * time.Second, 10 * time.Millisecond
	p99 := func(alloc func(int), end func(int) time.Time) float64 {
		var due []time.Time
		var late []time.Duration
		for i := range n {
			due = append(due, time.Now().Add(ttl))
			alloc(i)
			time.Sleep(gap)
		}
		for i := range n {
			late = append(late, end(i).Sub(due[i]))
		}
		return milliseconds(stats.Quantile(late, 0.99))
	}
	return f.versusEtcd(ctx, row{Measure: "Expiry lateness, p99", Unit: "ms", AtMost: 1.0 / 50}, func(s *site) float64 {
		s.renewAll(ctx, nil, 1) // For the handshakes.
		tokens, ids, ends := s.mint(n, quiet, ttl), make([]wire.LeaseID, n), sync.OnceValue(s.watchEnds(ctx, n))
		return p99(func(i int) { ids[i] = s.alloc(ctx, i, tokens[i]) }, func(i int) time.Time { return ends()[ids[i]] })
	}, func(e *etcd) float64 {
		ends := sync.OnceValue(e.watchEnds(ctx, n))
		return p99(func(i int) { e.alloc(ctx, i, ttl); e.attach(ctx, i) }, func(i int) time.Time { return ends()[i] })
	})
}

// Both sides are timed from one TTL after the last renewal was answered, until a watcher hears of the last end.
func massExpiry(ctx context.Context, f *fabric) []row {
	const n, ttl = 10000, 10 * time.Second
	return f.versusEtcd(ctx, row{Measure: "10,000 leases expiring together, the last", Unit: "ms", AtMost: 1.0 / 20}, func(s *site) float64 {
		ids, _ := s.grant(ctx, n, ttl)
		ends := s.watchEnds(ctx, n)
		s.renewAll(ctx, ids, 1)
		return lastAfter(time.Now().Add(ttl), ends())
	}, func(e *etcd) float64 {
		parallel(callers, n, func(i int) { e.alloc(ctx, i, ttl); e.attach(ctx, i) })
		ends := e.watchEnds(ctx, n)
		e.renewAll(ctx, n, 1)
		return lastAfter(time.Now().Add(ttl), ends())
	})
}

func lastAfter[K comparable](due time.Time, ends map[K]time.Time) float64 {
	return milliseconds(slices.MaxFunc(slices.Collect(maps.Values(ends)), time.Time.Compare).Sub(due))
}

func revocation(ctx context.Context, f *fabric) []row {
	r := row{Measure: "Revocation to the start of teardown, p99", Unit: "ms", Baseline: "one grant, p50", AtMost: 2}
	for range *rounds {
		s := f.newSite(f.scratch(), 1)
		var granted, revoked []time.Duration
		for i, token := range s.mint(1000, announced, time.Hour) {
			var id wire.LeaseID
			granted = append(granted, timeOf(func() { id = s.alloc(ctx, i, token) }))
			revoke, sent := s.revocation(i, id), time.Now()
			revoke(ctx)
			revoked = append(revoked, time.Unix(0, get(strconv.ParseInt(s.line()[0], 10, 64))).Sub(sent))
		}
		r.add(milliseconds(stats.Quantile(revoked, 0.99)), milliseconds(stats.Quantile(granted, 0.5)))
		s.close()
	}
	return []row{r}
}

// scale gives the most memory that the provider had, while it granted or after a restart.
func scale(ctx context.Context, f *fabric) []row {
	measure := func(n int) (memory, restart float64) {
		s := f.newSite(f.scratch(), 1)
		ids, _ := s.grant(ctx, n, time.Hour)
		memory = s.mebibytes("VmHWM")
		s.hangUp()
		s.kill()
		restart = milliseconds(timeOf(func() {
			s = f.newSite(s.state, 1)
			s.renew(ctx, 0, ids[0])
		}))
		defer s.close()
		return max(memory, s.mebibytes("VmHWM")), restart
	}
	smallMemory, smallRestart := measure(10000)
	memory, restart := measure(100000)
	return []row{
		figure("10,000 leases: peak memory", smallMemory, "MiB", 0),
		figure("100,000 leases: peak memory", memory, "MiB", 200),
		figure("10,000 leases: restart to first renewal", smallRestart, "ms", 0),
		figure("100,000 leases: restart to first renewal", restart, "ms", 2000),
	}
}
