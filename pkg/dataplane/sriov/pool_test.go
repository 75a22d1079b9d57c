package sriov

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestAVFIsInTheFirstPoolWhoseSelectorsAllMatch(t *testing.T) {
	cfg := Config{Pools: []Pool{
		{Name: "dpdk", Use: wire.VFIO, PFs: []string{"ens1*", "0000:3b:00.?"}, Drivers: []string{"iavf"}, Indexes: []Range{{0, 1}, {5, 5}}},
		{Name: "intel", Vendors: []string{"8086"}, Devices: []string{"154c"}, Drivers: []string{"iavf"}},
	}}
	for vf, want := range map[traits]string{
		{pf: "ens1f0", driver: "iavf", index: 5}:                                 "dpdk",
		{pfAddress: "0000:3b:00.1", driver: vfioDriver, index: 1}:                "dpdk",
		{pf: "ens1f0", driver: "iavf", index: 2, vendor: "8086", device: "154c"}: "intel",
		{pf: "ens2f0", driver: "iavf", vendor: "8086", device: "154c"}:           "intel",
		{pf: "ens2f0", driver: vfioDriver, vendor: "8086", device: "154c"}:       "",
		{pf: "ens2f0", driver: "iavf", vendor: "15b3", device: "154c"}:           "",
		{pf: "ens2f0", driver: "iavf", vendor: "8086", device: "1889"}:           "",
	} {
		pool, ok := cfg.poolOf(vf)
		check.Equal(t, []any{pool.Name, ok}, []any{want, want != ""})
	}
}
