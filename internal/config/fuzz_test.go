package config_test

import (
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/config"
)

// A file is refused by its name, or gives only what can be used.
func FuzzFiles(f *testing.F) {
	f.Add("pools: [{name: fast, directory: /mnt, providers: [n*]}]\nrdma: {memory: 2Gi}\ndiscovery: {listen: '0.0.0.0:7410'}")
	f.Add("vfPools: [{name: a, pfs: [eth1], vfs: '0-3,7', count: 8, use: vfio, vendors: ['8086']}]\nlinks: [{name: eth1, mbps: 10}]")
	f.Add("rdma: [{name: rdma, regionSize: 4Mi, leaseTTL: 60s}]\ngpu: {onLoss: keep}")
	f.Fuzz(func(t *testing.T, text string) {
		path := file(t, text)
		provider, err := config.LoadProvider(path)
		if err != nil {
			check.Says(t, err, path)
		} else if pools, err := provider.PoolsOf("n1"); err == nil {
			_, _ = provider.Network("n1") // It may refuse, but not panic.
			for _, pool := range pools {
				check.Equal(t, strings.ContainsAny(pool.Name, "/."), false)
			}
		}
		classes, err := config.LoadClasses(path)
		if err != nil {
			check.Says(t, err, path)
			return
		}
		for _, class := range classes {
			check.OK(t, class.Terms.Validate())
		}
	})
}
