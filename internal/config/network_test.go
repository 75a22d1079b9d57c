package config_test

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/config"
	"fabricbios.io/fabricbios/pkg/dataplane/sriov"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

func network(t *testing.T, text string) sriov.Config {
	t.Helper()
	p, err := config.LoadProvider(file(t, text))
	check.OK(t, err)
	cfg, err := p.Network("n1")
	check.OK(t, err)
	return cfg
}

func TestVFPoolsAsPeopleTypeThem(t *testing.T) {
	check.Equal(t, network(t, `
vfPools:
- {name: fabricbios.io/intel_dpdk, pfs: [eth1], vfs: "0 - 3, 6", vendors: ["0x8086"], devices: ["10CA"], use: VFIO, count: 8}
- {name: elsewhere, providers: [n2]}
- {vfs: 7, drivers: [iavf], advertise: false}
links: [{name: eth1, mbps: 25000}]`), sriov.Config{
		Pools: []sriov.Pool{
			{
				Name: "intel_dpdk", Advertised: true, Use: wire.VFIO, Count: 8, PFs: []string{"eth1"}, Vendors: []string{"8086"}, Devices: []string{"10ca"},
				Indexes: []sriov.Range{{First: 0, Last: 3}, {First: 6, Last: 6}},
			},
			{Name: "vf", Drivers: []string{"iavf"}, Indexes: []sriov.Range{{First: 7, Last: 7}}},
		},
		Capacities: host.Capacities{"eth1": 25e9},
	})
}

func TestOnlyAFileWithoutVFPoolsOpensEveryVF(t *testing.T) {
	for text, open := range map[string]bool{"": true, "vfPools: []": false, "vfPools: [{providers: [n2]}]": false} {
		check.Equal(t, network(t, text).Pools == nil, open)
	}
}

func TestABadVFPoolNamesTheKeyAndWhatIsAllowed(t *testing.T) {
	for text, want := range map[string][]string{
		"vfPools: [{name: a/b}]":                   {"vfPools[0]", "name", "40 letters"},
		"vfPools: [{use: dpdk}]":                   {"use", `"vfio"`},
		"vfPools: [{use: vfio, advertise: false}]": {"use", "advertise: true"},
		"vfPools: [{count: 4}]":                    {"count needs pfs"},
		"vfPools: [{count: -1, pfs: [a]}]":         {"count", "0 to 65535"},
		"vfPools: [{vfs: 3-1}]":                    {"vfs", "0-3,6"},
		"vfPools: [{vfs: -1}]":                     {"vfs", "0-3,6"},
		"vfPools: [{devices: [0x1520]}]":           {"devices[0]", "a string"},
		"vfPools: [{vendors: [intel]}]":            {"vendors[0]", "hexadecimal"},
		"vfPools: [{}, {use: rdma}]":               {"vfPools[1]", "another use"},
		"links: [{name: a}]":                       {"links[0].mbps", "1 to"},
		"links: [{mbps: 1}]":                       {"links[0].name", "interface name"},
		"links: [{name: a, mbps: 1}, {name: a}]":   {"links[1]", "twice"},
	} {
		_, err := config.LoadProvider(file(t, text))
		check.Says(t, err, want...)
	}
}
