//go:build e2e

package e2e

import (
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

func TestLibcni(t *testing.T) {
	newScene(t)
	cnirun, networks := install(t, "cnirun", "build", "./cnirun"), exampleNetworks(t)
	device := on(t, "n1", "basename $(readlink /sys/class/net/eth1/device/virtfn3)")
	pick := func(keys string) string {
		return strings.Replace(networks["vf"], `"pf": "eth1"`, `"deviceID": "`+device+`", `+keys, 1)
	}
	netns := func(t *testing.T) (name string, call func(verb, config string) (string, error)) {
		t.Helper()
		name = on(t, "n1", "name=pod-$(cat /proc/sys/kernel/random/uuid); ip netns add $name; echo $name")
		t.Cleanup(func() { on(t, "n1", "ip netns del "+name+" 2>/dev/null || true") })
		return name, func(verb, config string) (string, error) {
			return lab(config, "ssh", "n1", cnirun+" "+verb+" /var/run/netns/"+name)
		}
	}
	succeed := func(t *testing.T, call func(verb, config string) (string, error), verb, config string) {
		t.Helper()
		if _, err := call(verb, config); err != nil {
			t.Fatal(err)
		}
	}

	for name, c := range map[string]struct{ config, link string }{
		"vf":       {networks["vf"], "parentbus pci"},
		"macvlan":  {networks["macvlan"], "macvlan mode bridge"},
		"deviceID": {pick(`"mac": "02:00:00:AB:CD:EF"`), "link/ether 02:00:00:ab:cd:ef"},
	} {
		t.Run(name, func(t *testing.T) {
			pod, call := netns(t)
			succeed(t, call, "add", c.config)
			if link := on(t, "n1", "ip -n "+pod+" -d link show net1"); !strings.Contains(link, c.link) {
				t.Errorf("want %q in:\n%s", c.link, link)
			}
			on(t, "n1", "ip netns exec "+pod+" ping -c 1 -w 30 10.78.0.12")
			succeed(t, call, "check", c.config)
			succeed(t, call, "del", c.config)
			if links := on(t, "n1", "ip -n "+pod+" -o link"); strings.Contains(links, "\n") {
				t.Errorf("DEL left:\n%s", links)
			}
		})
	}

	t.Run("a setting that the NIC lacks leaves nothing behind", func(t *testing.T) {
		before := kernelState(t)
		_, call := netns(t)
		_, err := call("add", pick(`"vlan": 7, "link_state": "enable"`))
		check.Says(t, err, "link_state")
		if after := kernelState(t); after != before {
			t.Errorf("before:\n%s\nafter:\n%s", before, after)
		}
	})

	t.Run("a VF comes back when DEL never comes", func(t *testing.T) {
		pod, call := netns(t)
		succeed(t, call, "add", pick(`"vlan": 7, "trust": "on", "max_tx_rate": 100`))
		if state := kernelState(t); !strings.Contains(state, "vlan 7") || !strings.Contains(state, "trust on") {
			t.Errorf("the PF lacks the settings:\n%s", state)
		}
		on(t, "n1", "ip netns del "+pod+"; rm -r /var/lib/cni/networks/vf")
		awaitNoLeases(t)
	})
}
