// bench measures the lease core beside etcd, and the CNI plugin beside the reference one.
// It needs a network namespace of its own; scripts/bench.sh gives it one. With the argument
// "lab" it measures the transports instead, on the lab's nodes.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"strings"
	"time"
)

var (
	binDir  = flag.String("bin", "bin", "`directory` with our programs, and with macvlan and host-local")
	etcdCmd = flag.String("etcd", "etcd", "`command` that runs etcd")
	workDir = flag.String("work", os.TempDir(), "`directory` for both sides' state, on the disk to measure")
	docsDir = flag.String("docs", "", "`directory` of evidence.md, to write the results to")
	only    = flag.String("only", "", "`pattern` of the benchmarks to run")
	profile = flag.String("profile", "", "`file` for a CPU profile of each provider")
	rounds  = flag.Int("rounds", 5, "how often each side takes its turn")
	samples = flag.Int("samples", 20, "how often to time each lease operation in the lab")
)

var benchmarks = []struct {
	name string
	run  func(context.Context, *fabric) []row
}{
	{"grants", grants},
	{"renewals", renewals},
	{"renewal", renewal},
	{"lateness", lateness},
	{"mass-expiry", massExpiry},
	{"revocation", revocation},
	{"scale", scale},
	{"fleet", fleet},
	{"macvlan", macvlan},
	{"idle", idle},
}

// The first argument may choose one of these instead of the benchmarks.
var roles = map[string]func(context.Context){
	"controller": serveController, "lab": driveLab, "lab-holder": measureLab, "lab-peer": servePeer, "lab-tenant": serveTenant,
}

func main() {
	flag.Parse()
	log.SetFlags(0)
	if *rounds < 2 {
		log.Fatalf("--rounds is %d; an interval needs 2 or more", *rounds)
	}
	must(os.Setenv("QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING", "true"))
	ctx := context.Background()
	if role, ok := roles[flag.Arg(0)]; ok {
		role(ctx)
		return
	}
	pattern, r := get(regexp.Compile(*only)), newReport()
	f := openFabric(get(os.MkdirTemp(*workDir, "bench")))
	defer os.RemoveAll(f.dir)
	for _, b := range benchmarks {
		if pattern.MatchString(b.name) {
			start, rows := time.Now(), b.run(ctx, f)
			for _, row := range rows {
				fmt.Println(strings.Join(row.cells(), " | "))
			}
			log.Printf("(%s took %v)", b.name, time.Since(start).Round(time.Second))
			r.Rows = append(r.Rows, rows...)
		}
	}
	if *docsDir != "" && *only == "" {
		r.write()
	}
}

// A benchmark that meets an error has no result, so these end the run. Its children go with it.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}
