package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"maps"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/internal/stats"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

// In the lab, a holder on n1 leases from the deployed providers, with the cluster's CA.
// What is done by hand on n2 is left to a peer there.

var (
	n1 = control.ProviderPeer(wire.Provider{Name: "n1", Address: "10.77.0.11:7411"})
	n2 = control.ProviderPeer(wire.Provider{Name: "n2", Address: farHost + ":7411"})
)

const (
	// farHost is n2 on the cluster's network, and farPod is n2 on the one of the igb NICs.
	farHost, farPod = "10.77.0.12", "10.78.0.12"
	peerPort        = ":7500"
)

type labReport struct {
	Machine    string   `json:"machine"`
	Transports []result `json:"transports"`
	// Control is how many packets the agent sent to its provider while a link was idle, and while it was loaded.
	Control [2]int `json:"controlPackets"`
	// Writes is how often our pods wrote each resource of the API while a node was idle.
	Writes map[string]int `json:"idleAPIWrites"`
}

type result struct {
	Name string `json:"name"`
	lifecycle
	steady
}

func labCommand(args ...string) *exec.Cmd { return exec.Command("e2e/lab/lab.sh", args...) }

// driveLab runs where the lab does.
func driveLab(context.Context) {
	must(os.WriteFile(filepath.Join(os.Getenv("FABRICBIOS_LAB_DIR"), "run/share/bench"), get(os.ReadFile(get(os.Executable()))), 0o700))
	const run = "dd if=/share/bench of=/tmp/bench bs=4M status=none; chmod +x /tmp/bench; exec /tmp/bench "
	peer := start(labCommand("ssh", "n2", run+"lab-peer").Args...)
	defer peer.finish()
	peer.line()

	region := labCommand("ssh", "n1", "sh")
	region.Stdin = bytes.NewReader(get(os.ReadFile("e2e/programs/cxl-region.sh")))
	output(region)

	ca := output(labCommand("kubectl", "-n", "fabricbios", "get", "secret", "fabricbios-ca", "-o", `jsonpath={.data.ca\.pem}`))
	holder := labCommand("ssh", "n1", run+fmt.Sprintf("-rounds %d -samples %d lab-holder", *rounds, *samples))
	holder.Stdin = bytes.NewReader(get(json.Marshal(assignment{get(base64.StdEncoding.DecodeString(string(ca))), *only})))
	var r labReport
	must(json.Unmarshal(output(holder), &r))
	r.Machine = fmt.Sprintf("two emulated nodes with %s, which share %s", r.Machine, hardware())
	if fmt.Print(r.text()); *docsDir != "" && *only == "" {
		publish("bench-lab", r, r.text(), plot(r.marks(), 0.25, 0.5, 1, 2, 4))
	}
}

type assignment struct {
	CA   []byte
	Only string
}

// A holder is this program on n1.
type holder struct {
	*fabric
	agent, operates *control.Client
	peer            *rpc.Client
}

func measureLab(ctx context.Context) {
	var a assignment
	must(json.Unmarshal(get(io.ReadAll(os.Stdin)), &a))
	f, pattern := newFabric("", get(identity.ParseCA(a.CA))), get(regexp.Compile(a.Only))
	h := &holder{f, control.NewClient(f.enrol(identity.Agent, n1.Name)), control.NewClient(f.operator), get(rpc.Dial("tcp", farHost+peerPort))}
	r := labReport{Machine: kernel()}
	for _, t := range []struct {
		name string
		open func() transport
	}{
		{"NVMe/TCP", func() transport { return h.newVolume(ctx, wire.NVMeTCP) }},
		{"NVMe/RDMA", func() transport { return h.newVolume(ctx, wire.NVMeRDMA) }},
		{"RoCEv2", func() transport { return &region{h, rdmaPort()} }},
		{"Local RDMA NIC", h.newNIC},
		{"SR-IOV", func() transport { return newLink(wire.KindVF) }},
		{"VFIO", newVFIO},
		{"macvlan", func() transport { return newLink(wire.KindMacvlan) }},
		{"CXL", newSlice},
	} {
		if pattern.MatchString(t.name) {
			start, transport := time.Now(), t.open()
			r.Transports = append(r.Transports, result{t.name, h.lifecycle(ctx, transport), h.steady(ctx, transport)})
			transport.close(ctx)
			log.Printf("(%s took %v)", t.name, time.Since(start).Round(time.Second))
		}
	}
	if pattern.MatchString("control") {
		r.Control = controlTraffic()
	}
	if pattern.MatchString("idle") {
		r.Writes = apiWrites(ctx)
	}
	must(json.NewEncoder(os.Stdout).Encode(r))
}

// await is for the steps that a script would poll for.
func await(ctx context.Context, try func() error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	must(pace.Poll(ctx, 20*time.Millisecond, try))
}

func (r labReport) text() string {
	quantiles := func(samples []float64) string {
		return rounded(stats.Quantile(samples, 0.5)) + " / " + rounded(stats.Quantile(samples, 0.99))
	}
	lifecycles := [][]string{{"p50 / p99, ms", "Bind", "Renew", "Revoke", "Last I/O after a revocation", "Expiry cut-off", "Bind over by hand (95%)"}}
	steadies := [][]string{{"Over by hand (95%)", "By hand, MiB/s", "Throughput", "With our processes stopped", "By hand again", "Latency", "CPU a byte"}}
	for _, t := range r.Transports {
		lifecycles = append(lifecycles, []string{t.Name, quantiles(t.Bind.Samples), quantiles(t.Renew), quantiles(t.Revoke), quantiles(t.Stale), quantiles(t.CutOff), t.Bind.ratio()})
		steadies = append(steadies, []string{t.Name, rounded(stats.Quantile(t.Throughput.Baselines, 0.5)), t.Throughput.ratio(), t.Stopped.ratio(), t.Noise.ratio(), t.Latency.ratio(), t.CPU.ratio()})
	}
	return fmt.Sprintf("On %s. Lifecycle, from %d samples:\n\n%s\nSteady state, from %d rounds:\n\n%s%s",
		r.Machine, *samples, table(lifecycles), *rounds, table(steadies), r.chatter())
}

// chatter leaves out what was not measured.
func (r labReport) chatter() (text string) {
	if r.Control[0] > 0 {
		text = fmt.Sprintf("\nControl packets in %v: %d with the link idle, and %d with iperf3 filling it.\n", controlSpan, r.Control[0], r.Control[1])
	}
	if r.Writes == nil {
		return text
	}
	var writes []string
	for _, resource := range slices.Sorted(maps.Keys(r.Writes)) {
		writes = append(writes, fmt.Sprintf("%d of `%s`", r.Writes[resource], resource))
	}
	return text + fmt.Sprintf("\nAPI writes in %v, with %d idle leases on a node: %s.\n", idleSpan, idleLeases, cmp.Or(strings.Join(writes, ", "), "none"))
}

func (r labReport) marks() (marks []mark) {
	for _, t := range r.Transports {
		marks = append(marks, mark{t.Name + " throughput, leased", t.Throughput.judged(), 0.99}, mark{"by hand again", t.Noise.judged(), 0.99})
	}
	return marks
}
