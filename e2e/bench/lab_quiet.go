package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// These watch what the deployed daemons say while they hold leases for the deployed CNI plugin.

const (
	deployedPlugin = "/opt/cni/bin/fabricbios"
	controlSpan    = 30 * time.Second

	idleLeases, idleTTL, idleSpan = 110, 45 * time.Second, 90 * time.Second
)

// controlTraffic counts what the agent sends to the provider for one macvlan.
func controlTraffic() (packets [2]int) {
	const config = `{"cniVersion": "1.0.0", "name": "bench", "type": "fabricbios", "master": "eth1", "leaseTTL": "9s",
		"ipam": {"type": "static", "addresses": [{"address": "` + podAddress + `"}]}}`
	ip("netns add " + sandbox)
	defer ip("netns del " + sandbox)
	must(callCNI(deployedPlugin, "ADD", sandbox, config))
	for i, work := range []func(time.Duration){time.Sleep, func(span time.Duration) { iperf3(span) }} {
		time.Sleep(3 * time.Second) // For the grant's last acknowledgements.
		shell("nft 'add table inet bench; add chain inet bench out { type filter hook output priority 0; }; add rule inet bench out ip daddr 127.0.0.1 udp dport 7411 counter'")
		work(controlSpan)
		packets[i] = get(strconv.Atoi(string(shell(`nft list table inet bench | sed -n 's/.*packets \([0-9]*\).*/\1/p'; nft delete table inet bench`))))
	}
	must(callCNI(deployedPlugin, "DEL", sandbox, config))
	if packets[0] == 0 {
		panic("the counter has missed the renewals")
	}
	return packets
}

// writesSoFar counts, by resource, what the API server has logged of our service accounts.
func writesSoFar() map[string]int {
	counts := map[string]int{}
	for line := range strings.Lines(string(get(os.ReadFile("/share/api-writes.jsonl")))) {
		var event struct{ ObjectRef struct{ Resource string } }
		if strings.HasSuffix(line, "\n") {
			must(json.Unmarshal([]byte(line), &event))
			counts[event.ObjectRef.Resource]++
		}
	}
	return counts
}

// apiWrites counts the writes, by resource, while a node does nothing but hold leases for twice their TTL.
func apiWrites(ctx context.Context) map[string]int {
	config := fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "bench", "type": "fabricbios", "master": "eth1", "leaseTTL": %q,
		"prevResult": {"cniVersion": "1.0.0", "interfaces": [{"name": "net1", "sandbox": "bench"}]}}`, idleTTL)
	forAll := func(command string) {
		for i := range idleLeases {
			must(callCNI(deployedPlugin, command, fmt.Sprint(sandbox, i), config))
		}
	}
	shell(fmt.Sprintf("seq -f 'netns add %s%%g' 0 %d | ip -batch -", sandbox, idleLeases-1))
	defer shell(fmt.Sprintf("seq -f 'netns del %s%%g' 0 %d | ip -batch -", sandbox, idleLeases-1))
	first := writesSoFar()
	forAll("ADD")
	await(ctx, func() error {
		if n := writesSoFar()["fabricleases"] - first["fabricleases"]; n < idleLeases {
			return fmt.Errorf("the log has the mirrors of only %d leases", n)
		}
		return nil
	})
	time.Sleep(controlSpan) // For the FabricNode, which follows the provider's announcements.
	before := writesSoFar()
	time.Sleep(idleSpan)
	writes := map[string]int{}
	for resource, n := range writesSoFar() {
		if n > before[resource] {
			writes[resource] = n - before[resource]
		}
	}
	forAll("CHECK") // No lease was lost.
	forAll("DEL")
	return writes
}
