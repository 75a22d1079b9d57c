package shim

import (
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestAConfigAsPeopleTypeIt(t *testing.T) {
	got, err := parseLease([]byte(`{
		"cniVersion": "1.0.0", "name": "n", "type": "fabricbios", "ipam": {"type": "static"}, "pciBusID": "x",
		"deviceId": " AF:06.0", "spoofchk": "ON", "trust": "Off", "link_state": "Enable", "leaseTTL": "90s", "onLoss": "keep",
		"vlan": 7, "vlanQoS": 3, "vlanProto": "802.1AD", "max_tx_rate": 100, "mac": "02:00:00:00:00:01",
		"runtimeConfig": {"mac": "02:00:00:00:00:AB", "deviceID": "0000:01:00.1"}
	}`), "IgnoreUnknown=1;K8S_POD_UID=u;K8S_POD_NAMESPACE=ns;K8S_POD_NAME=p;K8S_POD_INFRA_CONTAINER_ID=c;MAC=02:00:00:00:00:02", "c")
	check.OK(t, err)
	mac := &[6]byte{2, 0, 0, 0, 0, 0xab}
	check.Equal(t, got, &agentapi.NetworkLease{
		Pod:      wire.Pod{UID: "u", Namespace: "ns", Name: "p"},
		Resource: wire.LocalResource{Resource: "vf/0000:af:06.0", Terms: wire.Terms{TTL: 90 * time.Second, Grace: 5 * time.Second, OnLoss: wire.OnLossKeep}},
		Link: wire.LinkParams{MAC: mac, VF: wire.VFSettings{
			MAC: mac, VLAN: &wire.VLAN{ID: 7, QoS: 3, EtherType: 0x88a8}, SpoofCheck: new(true), Trust: new(false), LinkState: new(uint8(1)), MaxRate: new(uint32(100)),
		}},
	})
}

func TestOutsideKubernetesTheContainerStandsInForThePod(t *testing.T) {
	got, err := parseLease([]byte(`{"master": "eth0", "mode": "VEPA", "mtu": 1400}`), "", "c")
	check.OK(t, err)
	check.Equal(t, []any{got.Pod, got.Resource.Resource, got.Link}, []any{
		wire.Pod{UID: "c"}, wire.ResourceID("macvlan/eth0"), wire.LinkParams{MTU: 1400, Macvlan: wire.MacvlanParams{Mode: "vepa"}},
	})
}

func TestABadConfigNamesTheKeyAndWhatIsAllowed(t *testing.T) {
	for keys, want := range map[string][]string{
		``:                                      {"deviceID", "pf", "master"},
		`"pf": "a", "master": "b"`:              {"exactly one"},
		`"pf": "../a"`:                          {"pf", "interface name"},
		`"deviceID": "eth0"`:                    {"deviceID", "0000:01:10.0"},
		`"pf": "a", "spoofcheck": "on"`:         {`"spoofcheck"`, "spoofchk"},
		`"pf": "a", "spoofchk": "of"`:           {"spoofchk", "off, on"},
		`"pf": "a", "spoofchk": true`:           {"spoofchk", "a string"},
		`"pf": "a", "vlan": 4095`:               {"vlan", "0 to 4094"},
		`"pf": "a", "vlan": "7"`:                {"vlan", "whole number"},
		`"pf": "a", "vlan": 1, "VLAN": 2`:       {"vlan is set twice"},
		`"pf": "a", "vlanQoS": 1`:               {"vlanQoS", "need a vlan"},
		`"pf": "a", "mac": "01:00:00:00:00:01"`: {"mac", "unicast"},
		`"pf": "a", "mode": "bridge"`:           {"mode", "macvlan"},
		`"master": "a", "vlan": 7`:              {"vlan", "for a VF"},
		`"master": "a", "mode": "l2"`:           {"mode", "bridge, private, vepa, passthru"},
		`"master": "a", "mtu": -1`:              {"mtu", "0 to 65535"},
		`"master": "a", "leaseTTL": "0s"`:       {"leaseTTL", "1s to 24h"},
		`"master": "a", "leaseTTL": 90`:         {"leaseTTL", `"90s"`},
		`"master": "a", "onLoss": "ignore"`:     {"onLoss", `"keep"`},
		`"master": "a", "runtimeConfig": ["a"]`: {"runtimeConfig"},

		`"pf": "a", "min_tx_rate": 2, "max_tx_rate": 1`: {"min_tx_rate", "max_tx_rate"},
	} {
		_, err := parseLease([]byte("{"+keys+"}"), "", "c")
		check.Says(t, err, want...)
	}
}
