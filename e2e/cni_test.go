//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"fabricbios.io/fabricbios/internal/check"
)

// exampleNetworks returns the spec.config of each example NetworkAttachmentDefinition.
func exampleNetworks(t *testing.T) map[string]string {
	t.Helper()
	data, err := os.ReadFile("../deployments/examples/networks.yaml")
	if err != nil {
		t.Fatal(err)
	}
	networks := map[string]string{}
	for document := range strings.SplitSeq(string(data), "\n---\n") {
		var definition struct {
			Metadata struct{ Name string }
			Spec     struct{ Config string }
		}
		if err := yaml.Unmarshal([]byte(document), &definition); err != nil {
			t.Fatal(err)
		}
		networks[definition.Metadata.Name] = definition.Spec.Config
	}
	return networks
}

// cnirun is its path on the nodes, once it is installed.
var cnirun string

// A sandbox is a network namespace on a node, for which the tests call the plugin as Multus would.
type sandbox struct{ node, name, podUID string }

func newSandbox(t *testing.T, podUID string) sandbox {
	t.Helper()
	return newSandboxOn(t, "n1", podUID)
}

func newSandboxOn(t *testing.T, node, podUID string) sandbox {
	t.Helper()
	if cnirun == "" {
		cnirun = install(t, "cnirun", "build", "./cnirun")
		on(t, "n2", "cp /share/cnirun "+cnirun)
	}
	s := sandbox{node, on(t, node, "name=pod-$(cat /proc/sys/kernel/random/uuid); ip netns add $name; echo $name"), podUID}
	t.Cleanup(func() { s.vanish(t) })
	return s
}

func (s sandbox) vanish(t *testing.T) {
	t.Helper()
	on(t, s.node, "ip netns del "+s.name+" 2>/dev/null || true")
}

func (s sandbox) try(verb, config string) error {
	_, err := lab(config, "ssh", s.node, "POD_UID="+s.podUID+" "+cnirun+" "+verb+" /var/run/netns/"+s.name)
	return err
}

func (s sandbox) call(t *testing.T, verb, config string) {
	t.Helper()
	check.OK(t, s.try(verb, config))
}

func (s sandbox) run(t *testing.T, script string) string {
	t.Helper()
	return must(t, script, "ssh", s.node, "ip netns exec "+s.name+" sh -e")
}

const pingN2 = "ping -c 1 -w 30 10.78.0.12"

func vfAddress(t *testing.T, index int) string {
	t.Helper()
	return on(t, "n1", fmt.Sprintf("basename $(readlink /sys/class/net/eth1/device/virtfn%d)", index))
}

// withKeys adds keys to a network, as Multus does its deviceID.
func withKeys(config, keys string) string { return strings.Replace(config, "{", "{"+keys+",", 1) }

func withDevice(config, address string) string { return withKeys(config, `"deviceID": "`+address+`"`) }

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("want %q in:\n%s", part, text)
		}
	}
}

func TestLibcni(t *testing.T) {
	newScene(t)
	networks := exampleNetworks(t)
	vf3 := withDevice(networks["vf"], vfAddress(t, 3))

	for name, c := range map[string]struct{ config, link string }{
		"pf":       {networks["any-vf"], "parentbus pci"},
		"macvlan":  {withKeys(networks["macvlan"], `"bcqueuelen": 2000, "max_tx_rate": 10`), "macvlan mode bridge bcqueuelen 2000"},
		"deviceID": {withKeys(vf3, `"mac": "02:00:00:AB:CD:EF"`), "link/ether 02:00:00:ab:cd:ef"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t, "")
			s.call(t, "add", c.config)
			contains(t, s.run(t, "ip -d link show net1; "+pingN2), c.link)
			contains(t, on(t, "n2", "ip neigh"), s.run(t, "cat /sys/class/net/net1/address"))
			s.call(t, "check", c.config)
			s.call(t, "del", c.config)
			if links := s.run(t, "ip -o link"); strings.Contains(links, "\n") {
				t.Errorf("DEL left:\n%s", links)
			}
		})
	}

	t.Run("a setting that the NIC lacks leaves nothing behind", func(t *testing.T) {
		before, s := kernelState(t), newSandbox(t, "")
		check.Says(t, s.try("add", withKeys(vf3, `"vlan": 7, "link_state": "enable"`)), "link_state")
		check.Says(t, s.try("add", withKeys(vf3, `"min_tx_rate": 1001`)), "min_tx_rate", "of its 1000 Mbit/s")
		check.Equal(t, kernelState(t), before)
	})

	t.Run("a VF and its address come back when DEL never comes, and a late one spares the next pod", func(t *testing.T) {
		old, heir := newSandbox(t, ""), newSandbox(t, "")
		old.call(t, "add", withKeys(vf3, `"vlan": 7, "trust": "on", "max_tx_rate": 100`))
		contains(t, kernelState(t), "vlan 7", "trust on", "max_tx_rate 100Mbps")
		old.vanish(t)
		awaitNoLeases(t)
		eventually(t, "the address is free", func() error {
			_, err := lab("", "ssh", "n1", "! ls /var/lib/cni/networks/vf | grep ^10 >&2")
			return err
		})
		heir.call(t, "add", vf3)
		old.call(t, "del", vf3)
		heir.run(t, pingN2)
		heir.call(t, "check", vf3)
		heir.call(t, "del", vf3)
	})
}
