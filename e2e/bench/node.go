package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/internal/stats"
)

// As deployed, the socket and the notes beside it are on a tmpfs.
const agentSocket = "/run/agent.sock"

// A node is the real daemons in --dev mode, with the link "uplink".
type node struct {
	dir             string
	provider, agent process
}

func ip(args string) { output(exec.Command("ip", strings.Fields(args)...)) }

func (f *fabric) newNode(ctx context.Context) *node {
	n := &node{dir: f.scratch()}
	ip("link add uplink up type veth peer name far")
	ip("link set far up")
	flags := []string{"--dev", "--state-dir", n.dir, "--log-level", "error"}
	n.provider = start(append([]string{filepath.Join(*binDir, "fabricbiosd"), "--run-dir", runDir(n.dir)}, flags...)...)
	n.agent = start(append([]string{filepath.Join(*binDir, "fabricbios-agent"), "--socket", agentSocket}, flags...)...)
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	must(pace.Poll(ctx, 50*time.Millisecond, func() error { return n.cni("fabricbios-cni", "STATUS", "") }))
	return n
}

func (n *node) close() {
	n.agent.kill()
	n.provider.kill()
	ip("-all netns del")
	ip("link del uplink")
	must(os.RemoveAll(n.dir))
}

// cni runs a plugin for a pod's namespace, with the same configuration for either.
func (n *node) cni(plugin, command, pod string) error {
	return callCNI(filepath.Join(*binDir, plugin), command, pod, fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "bench", "type": "fabricbios", "master": "uplink", "agentSocket": %q,
		"ipam": {"type": "host-local", "dataDir": %q, "subnet": "10.99.0.0/16"}}`, agentSocket, n.dir))
}

func callCNI(plugin, command, pod, config string) error {
	cmd := exec.Command(plugin)
	cmd.Env = []string{"CNI_COMMAND=" + command, "CNI_CONTAINERID=" + pod, "CNI_NETNS=/var/run/netns/" + pod, "CNI_IFNAME=net1", "CNI_PATH=" + filepath.Dir(plugin)}
	cmd.Stdin = strings.NewReader(config)
	if out, err := cmd.Output(); err != nil {
		return fmt.Errorf("%s %s: %w: %s", plugin, command, err, out)
	}
	return nil
}

func macvlan(ctx context.Context, f *fabric) []row {
	n := f.newNode(ctx)
	defer n.close()
	commands := []string{"ADD", "DEL"}
	var rows []row
	for _, command := range commands {
		rows = append(rows, row{Measure: "macvlan " + command + ", p50", Unit: "ms", Baseline: "reference plugin", AtMost: 1.1})
	}
	for round := range *rounds {
		took := map[string][]time.Duration{}
		for i := range 40 {
			for _, plugin := range []string{"fabricbios-cni", "macvlan"} {
				pod := fmt.Sprint(plugin, round, "-", i)
				ip("netns add " + pod)
				for _, command := range commands {
					time.Sleep(50 * time.Millisecond) // For the kernel's deferred work on the last call.
					took[plugin+command] = append(took[plugin+command], timeOf(func() { must(n.cni(plugin, command, pod)) }))
				}
			}
		}
		for i, command := range commands {
			rows[i].add(milliseconds(stats.Quantile(took["fabricbios-cni"+command], 0.5)), milliseconds(stats.Quantile(took["macvlan"+command], 0.5)))
		}
		ip("-all netns del")
	}
	return rows
}

// idle watches for a third of the default TTL, in which each lease is renewed once.
func idle(ctx context.Context, f *fabric) []row {
	const span = 200 * time.Second
	n := f.newNode(ctx)
	defer n.close()
	for i := range 110 {
		pod := fmt.Sprint("pod", i)
		ip("netns add " + pod)
		must(n.cni("fabricbios-cni", "ADD", pod))
	}
	before := n.agent.cpu() + n.provider.cpu()
	time.Sleep(span)
	return []row{
		figure("Idle agent and provider, 110 leases: memory", n.agent.mebibytes("VmRSS")+n.provider.mebibytes("VmRSS"), "MiB", 100),
		figure("Idle agent and provider, 110 leases: CPU", 100*(n.agent.cpu()+n.provider.cpu()-before).Seconds()/span.Seconds(), "% of a core", 1),
	}
}
