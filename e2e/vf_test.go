//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
)

// echoes counts the pings that n2 has received.
func echoes(t *testing.T) string {
	t.Helper()
	return on(t, "n2", "nstat -asz IcmpInEchos | awk '/^Icmp/ {print $2}'")
}

// flood pings n2 from a sandbox until the test ends, and brings any link that it can find up again.
func (s sandbox) flood(t *testing.T) {
	t.Helper()
	before := echoes(t)
	pid := s.run(t, `setsid sh -c 'while :; do ping -q -i 0.02 -w 5 10.78.0.12; for l in $(ls /sys/class/net); do ip link set $l up; done; sleep 1; done' >/dev/null 2>&1 </dev/null & echo $!`)
	t.Cleanup(func() { on(t, "n1", "kill -KILL -"+pid) })
	eventually(t, "the flood arrives", func() error {
		if echoes(t) == before {
			return fmt.Errorf("n2 is still at %s", before)
		}
		return nil
	})
}

func wantSilence(t *testing.T) {
	t.Helper()
	before := echoes(t)
	time.Sleep(8 * time.Second) // For a whole round of the flood.
	check.Equal(t, echoes(t), before)
}

func TestVFTraffic(t *testing.T) {
	slow(t)
	newScene(t)
	address := vfAddress(t, 2)
	network := withDevice(exampleNetworks(t)["vf"], address)

	t.Run("a VF reaches the other node's VF in its own VLAN alone", func(t *testing.T) {
		attach := func(node, vlan, last string) sandbox {
			s, config := newSandboxOn(t, node, ""), `{"cniVersion": "1.0.0", "name": "tagged", "type": "fabricbios", "pf": "eth1", "vlan": `+vlan+`,
				"vlanProto": "802.1Q", "ipam": {"type": "static", "addresses": [{"address": "10.78.7.`+last+`/24"}]}}`
			s.call(t, "add", config)
			t.Cleanup(func() { s.call(t, "del", config) })
			return s
		}
		attach("n2", "7", "1")
		attach("n2", "8", "2")
		s := attach("n1", "7", "3")
		s.run(t, "ping -c 1 -w 30 10.78.7.1")
		contains(t, s.run(t, "ping -c 3 -w 5 10.78.7.2 || true"), " 0 received")
		attach("n1", "8", "4").run(t, "ping -c 1 -w 30 10.78.7.2")
	})

	// QEMU's igb keeps the setting, but drops no frame for it. The PF's driver does guard the MAC.
	t.Run("spoof checking is set, and a MAC that was given cannot be changed", func(t *testing.T) {
		for _, setting := range []string{"off", "on"} {
			s := newSandbox(t, "")
			config := withKeys(strings.Replace(network, `"spoofchk": "on"`, `"spoofchk": "`+strings.ToUpper(setting)+`"`, 1), `"mac": "02:00:00:00:00:07"`)
			s.call(t, "add", config)
			s.run(t, "ip link set net1 address 02:00:00:00:00:08 || true; "+pingN2)
			contains(t, on(t, "n1", "ip link show eth1 | grep 'vf 2'"), "02:00:00:00:00:07", "spoof checking "+setting)
			contains(t, on(t, "n2", "ip neigh show dev eth1"), "02:00:00:00:00:07")
			s.call(t, "del", config)
		}
	})

	t.Run("revocation under load finds a VF that was renamed, bounced and moved", func(t *testing.T) {
		s, hideout := newSandbox(t, ""), newSandbox(t, "")
		s.call(t, "add", network)
		defer s.call(t, "del", network)
		s.run(t, "ip link set net1 down; ip link set net1 name hidden alias x; ip link set hidden netns "+hideout.name)
		hideout.run(t, "ip link set hidden address 02:00:00:00:00:09 || true; ip addr add 10.78.0.99/24 dev hidden; ip link set hidden up")
		hideout.flood(t)
		l := query[[]lease](t, "lease", "list")[0]
		revoke(t, l)
		wantSilence(t)
		check.Equal(t, hideout.run(t, "ls /sys/class/net"), "lo")
		storiesOf(t, l)[0].want(t, audit.Bind, audit.Revoke, audit.Teardown)
	})

	t.Run("a fenced VF forwards nothing", func(t *testing.T) {
		s, override := newSandbox(t, ""), "/sys/bus/pci/devices/"+address+"/driver_override"
		s.call(t, "add", network)
		s.flood(t)
		on(t, "n1", "echo none >"+override) // Its driver can then not be bound again.
		_, err := fabricctl("lease", "revoke", query[[]lease](t, "lease", "list")[0].ID.String())
		on(t, "n1", "echo >"+override)
		defer must(t, "", "fabricctl", "resource", "remediate", "vf/"+address)
		check.Says(t, err, "FENCED: access is cut off")
		wantSilence(t)
		s.call(t, "del", network)
		check.Says(t, newSandbox(t, "").try("add", network), "fenced")
	})
}

// It runs on n2, where all seven VFs are open to pf.
func TestVFChurn(t *testing.T) {
	slow(t)
	newScene(t)
	const state = `ip -o link show eth1 | tr '\\' '\n' | grep ' vf ' | sed '/ether 02:00:00/! s/ether [^ ]*//'; ls -d /sys/class/net/eth1/device/virtfn*/net/* | wc -l
		ip -all netns exec ls /sys/class/net | grep -v '^lo$\|^netns\|^$\|^eth0' || true
		find /var/lib/cni/networks/any-vf /var/lib/fabricbios/agent/attachments /run/fabricbios/agent.sock.d -name '10.*' -o -name '*.json*' 2>/dev/null || true`
	var namespaces []string
	for range 16 {
		namespaces = append(namespaces, "/var/run/netns/"+newSandboxOn(t, "n2", "").name)
	}
	before := on(t, "n2", state)

	network := withKeys(exampleNetworks(t)["any-vf"], `"vlan": 9, "trust": "on", "max_tx_rate": 100`)
	must(t, network, "ssh", "n2", "cat >/tmp/network; setsid --fork sh -c '"+cnirun+" churn "+strings.Join(namespaces, " ")+" </tmp/network; echo exit $?' >/tmp/churn 2>&1")
	var out string
	for start := time.Now(); !strings.Contains(out, "exit ") && time.Since(start) < 8*patience; out = on(t, "n2", "cat /tmp/churn") {
		time.Sleep(5 * time.Second)
	}
	t.Log(out)
	contains(t, out, "exit 0")
	eventually(t, "n2 is as it was", func() error {
		if after := on(t, "n2", state); after != before {
			return fmt.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
		return nil
	})
}
