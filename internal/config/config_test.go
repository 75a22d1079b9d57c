package config_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp/cmpopts"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/config"
	"fabricbios.io/fabricbios/pkg/wire"
)

func file(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.yaml")
	check.OK(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestAProviderFileAsPeopleSaveIt(t *testing.T) {
	want, err := config.LoadProvider("")
	check.OK(t, err)
	empty, err := config.LoadProvider(file(t, "# nothing\n"))
	check.OK(t, err)
	endpoints := cmpopts.EquateComparable(config.Endpoint{})
	check.Equal(t, empty, want, endpoints)

	want.Pools, want.RDMA.Memory = []config.Pool{{Name: "fast", Directory: "/mnt/fast"}}, 2<<30
	const clean = "pools:\n- name: fast\n  directory: /mnt/fast\nrdma:\n  memory: 2Gi\n"
	for _, text := range []string{
		clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), "---\n" + clean + "nvme:\n",
		strings.NewReplacer("rdma", "RDMA", "2Gi", "2 Gi").Replace(clean), strings.ReplaceAll(clean, "2Gi", "2147483648"),
	} {
		got, err := config.LoadProvider(file(t, text))
		check.OK(t, err)
		check.Equal(t, got, want, endpoints)
	}
}

func TestABadProviderFileNamesTheKeyAndWhatIsAllowed(t *testing.T) {
	for text, want := range map[string][]string{
		"pool: []":                              {`unknown key "pool"`, "pools, poolReserve, zone, nvme"},
		"nvme: {prot: 1}":                       {`"nvme.prot"`, "address, port"},
		"nvme: {port: 70000}":                   {"nvme.port", "1 to 65535"},
		"nvme: {port: high}":                    {"nvme.port", "whole number"},
		"nvme: {address: 0.0.0.0}":              {"nvme.address", "IP address"},
		"nvme: 4420":                            {"nvme is 4420", "address, port"},
		"rdma: {memory: 2GB}":                   {"rdma.memory", "64Mi"},
		"rdma: {memory: 2000m}":                 {"rdma.memory", "64Mi"},
		"poolReserve: -1":                       {"poolReserve", "whole number of bytes"},
		"poolReserve: 1\npoolreserve: 2":        {"poolReserve is set twice"},
		"pools: {name: a}":                      {"pools", "a list"},
		"pools: [{name: a/b, directory: /a}]":   {"pools[0].name", "lower-case"},
		"pools: [{name: a, directory: a}]":      {"pools[0].directory", "absolute"},
		"gpu: {shares: 1}":                      {"gpu.shares", "2 to 64"},
		"gpu: {driverRoot: run}":                {"gpu.driverRoot", "absolute"},
		`gpu: {exclude: [a, "["]}`:              {"gpu.exclude[1]", "pattern"},
		"cxl: {sliceSize: 3Mi}":                 {"cxl.sliceSize", "multiple of 2Mi"},
		"audit: {fileSize: 64}":                 {"audit.fileSize", "4Ki"},
		"audit: {files: 0}":                     {"audit.files", "1 to"},
		"discovery: {listen: 7410}":             {"discovery.listen", "IP:PORT"},
		"discovery: {peers: [192.0.2.1:1]}":     {"discovery.peers", "discovery.listen"},
		"discovery: {interface: eth0}":          {"discovery.interface", "multicast"},
		"tls_required: never":                   {"tls_required", "true or false"},
		"- a":                                   {"an object"},
		"nvme: [":                               {"line 1"},
		"nvme: {port: 1}\n---\nnvme: {port: 2}": {"one YAML document"},
		strings.Repeat("#", 1<<20+1):            {"limit"},

		"pools: [{name: a, directory: /a}, {name: b, directory: /a/}]": {"pools[1]", "pools[0]"},
		"pools: [{name: a, lvmThin: v/t}, {name: b, lvmThin: v/t}]":    {"pools[1]", "pools[0]"},
		"pools: [{name: a, directory: /a, lvmThin: v/t}]":              {"pools[0]", "both"},
		`pools: [{name: a, lvmThin: v/t, providers: ["["]}]`:           {"pools[0].providers[0]", "pattern"},
		"nvme: {rdmaAddress: host}":                                    {"nvme.rdmaAddress", "IP address"},
	} {
		path := file(t, text)
		_, err := config.LoadProvider(path)
		check.Says(t, err, append(want, path)...)
	}
}

func TestAPoolMayDifferByProvider(t *testing.T) {
	p, err := config.LoadProvider(file(t, "pools: [{name: a, directory: /a, providers: [N1, big-*]}, {name: a, lvmThin: v/t, providers: ['*2']}]"))
	check.OK(t, err)
	for provider, want := range map[string][]config.Pool{"n1": p.Pools[:1], "n2": p.Pools[1:], "n3": nil} {
		got, err := p.PoolsOf(provider)
		check.OK(t, err)
		check.Equal(t, got, want)
	}
	_, err = p.PoolsOf("big-2")
	check.Says(t, err, "pools[1]", "big-2")
}

func TestClasses(t *testing.T) {
	terms := wire.Terms{TTL: 10 * time.Minute, Grace: 5 * time.Second}
	standard := config.Class{Resource: "fabricbios.io/rdma", Kind: wire.KindNIC, Region: wire.KindRDMA, PerNode: 64, Terms: terms}
	standard.Terms.Size = 64 << 20
	gpu, cxl := config.Class{Resource: "fabricbios.io/gpu", Kind: wire.KindGPU, Terms: terms}, config.Class{Resource: "fabricbios.io/cxl", Kind: wire.KindCXL, Terms: terms}
	vf := config.Class{Resource: "fabricbios.io/vf", Kind: wire.KindVF, Terms: terms}
	got, err := config.LoadClasses("")
	check.OK(t, err)
	check.Equal(t, got, []config.Class{standard, gpu, cxl, vf})

	got, err = config.LoadClasses(file(t, "rdma: [{name: fabricbios.io/rdma}, {name: big, regionSize: 1Gi, perNode: 2, leaseTTL: 1m, onLoss: Keep}]"))
	check.OK(t, err)
	check.Equal(t, got, []config.Class{standard, {
		Resource: "fabricbios.io/big", Kind: wire.KindNIC, Region: wire.KindRDMA,
		PerNode: 2, Terms: wire.Terms{TTL: time.Minute, Grace: 5 * time.Second, OnLoss: wire.OnLossKeep, Size: 1 << 30},
	}, gpu, cxl, vf})

	got, err = config.LoadClasses(file(t, "rdma: [{name: mpi, memory: None, ports: [mlx5_*]}, {name: direct, memory: GPU, pool: [n2]}]\ngpu: {onLoss: keep}"))
	check.OK(t, err)
	gpu.Terms.OnLoss = wire.OnLossKeep
	check.Equal(t, got, []config.Class{
		{Resource: "fabricbios.io/mpi", Kind: wire.KindNIC, PerNode: 64, Terms: terms, Ports: []string{"mlx5_*"}},
		{Resource: "fabricbios.io/direct", Kind: wire.KindNIC, Region: wire.KindGPUDirect, PerNode: 64, Terms: standard.Terms, Pool: []string{"n2"}},
		gpu, cxl, vf,
	})

	for text, want := range map[string][]string{
		"rdma: [{}]":                       {"rdma[0]", "name"},
		"rdma: [{name: a}, {name: a}]":     {"rdma[1]", "taken"},
		"rdma: [{name: a, regionSize: 0}]": {"regionSize", "4Ki"},
		"rdma: [{name: a, perNode: 0}]":    {"perNode", "1 to 1024"},
		"rdma: [{name: a, leaseTTL: 0s}]":  {"leaseTTL", "1s to 24h"},
		"rdma: [{name: a, leaseTTL: 90}]":  {"leaseTTL", `"90s"`},
		"rdma: [{name: a, memory: disk}]":  {"memory", `"host", "gpu" or "none"`},
		"cxl: {onLoss: never}":             {"cxl", "onLoss"},

		"rdma: [{name: a, memory: none, regionSize: 1Mi}]": {"memory is none", "regionSize"},
		"rdma: [{name: a, memory: gpu, regionSize: 1Mi}]":  {"regionSize", "multiple of 2Mi"},
	} {
		_, err := config.LoadClasses(file(t, text))
		check.Says(t, err, want...)
	}
}
