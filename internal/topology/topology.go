// Package topology says where devices are on a machine, and how near to one another.
package topology

import (
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Locate returns the place of the device at a path in sysfs. What is not known stays empty.
func Locate(path ...string) *wire.Device {
	d := new(wire.Device)
	dir, err := filepath.EvalSymlinks(filepath.Join(path...))
	if err != nil {
		return d
	}
	if i := strings.LastIndex(dir, "/devices/pci"); i >= 0 {
		d.PCIPath = dir[i+len("/devices/"):]
	}
	text, _ := host.ReadAttr(dir, "numa_node") // It is missing, or -1, without NUMA.
	if node, err := strconv.ParseUint(text, 10, 16); err == nil {
		d.NUMA = new(uint16(node))
	}
	return d
}

// Nearness is 0 for devices with nothing in common, 1 on one NUMA node, 2 under one
// root complex, and one more for each bridge that both are behind.
func Nearness(a, b *wire.Device) int {
	if a == nil || b == nil {
		return 0
	}
	shared, bridges := 0, strings.Split(b.PCIPath, "/")
	for i, bridge := range strings.Split(a.PCIPath, "/") {
		if bridge == "" || slices.Index(bridges, bridge) != i {
			break
		}
		shared++
	}
	if shared > 0 || a.NUMA != nil && b.NUMA != nil && *a.NUMA == *b.NUMA {
		return shared + 1
	}
	return 0
}
