package topology_test

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/topology"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestNearnessFallsWithEachHop(t *testing.T) {
	sysfs := check.Tree(t, map[string]string{
		"gpu": "-> devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0",

		"devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/numa_node": "0\n",
		"devices/pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/numa_node": "0\n",
		"devices/pci0000:00/0000:00:02.0/0000:05:00.0/numa_node":              "0\n",
		"devices/pci0000:40/0000:40:01.0/numa_node":                           "0\n",
		"devices/pci0000:80/0000:80:01.0/numa_node":                           "1\n",
		"devices/pci0000:c0/0000:c0:01.0/numa_node":                           "-1\n",
	})
	gpu := topology.Locate(sysfs, "gpu")
	check.Equal(t, gpu, &wire.Device{PCIPath: "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0", NUMA: new(uint16(0))})
	var got []int
	for _, path := range []string{
		"pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0", "pci0000:00/0000:00:02.0/0000:05:00.0",
		"pci0000:40/0000:40:01.0", "pci0000:80/0000:80:01.0", "pci0000:c0/0000:c0:01.0", "missing",
	} {
		got = append(got, topology.Nearness(gpu, topology.Locate(sysfs, "devices", path)))
	}
	check.Equal(t, got, []int{4, 2, 1, 0, 0, 0})
}
