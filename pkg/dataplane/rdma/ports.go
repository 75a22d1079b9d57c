package rdma

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/host"
)

// The kernel fills a GID table from the bottom, so after this many empty entries
// the rest are taken to be empty too.
const longestGap = 16

// Ports finds the machine's RDMA ports in sysfs.
type Ports struct {
	// Sysfs is where sysfs is mounted.
	Sysfs string
	// Prefer is the node's address. A RoCE port that has it is used before any other.
	Prefer netip.Addr
}

// A Port is the best way to use one device.
type Port struct {
	agentapi.RDMAPort
	// Node is the verbs device, such as /dev/infiniband/uverbs0.
	Node string
	rank int
}

// List returns one active port for each device, best first.
func (p Ports) List() ([]Port, error) {
	devices, err := os.ReadDir(filepath.Join(p.Sysfs, "class/infiniband_verbs"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var ports []Port
	for _, uverbs := range devices {
		name, err := host.ReadAttr(p.Sysfs, "class/infiniband_verbs", uverbs.Name(), "ibdev")
		if err != nil { // The directory also holds abi_version.
			continue
		}
		if candidates := p.addresses(name); len(candidates) > 0 {
			best := slices.MinFunc(candidates, byRank)
			best.Node = filepath.Join("/dev/infiniband", uverbs.Name())
			ports = append(ports, best)
		}
	}
	if len(ports) == 0 {
		return nil, errors.New("no RDMA device has an active port")
	}
	slices.SortStableFunc(ports, byRank)
	return ports, nil
}

func byRank(a, b Port) int { return a.rank - b.rank }

// addresses returns every usable GID on the active ports of a device.
func (p Ports) addresses(device string) []Port {
	var found []Port
	for number := 1; number < 256; number++ {
		dir := filepath.Join(p.Sysfs, "class/infiniband", device, "ports", strconv.Itoa(number))
		state, err := host.ReadAttr(dir, "state")
		if err != nil {
			break
		}
		for index, last := 0, 0; index < min(256, last+longestGap) && strings.HasSuffix(state, "ACTIVE"); index++ {
			if gid, rank, ok := p.gid(dir, strconv.Itoa(index)); ok {
				port := agentapi.RDMAPort{Device: device, Port: uint8(number), GIDIndex: uint8(index), GID: gid}
				found, last = append(found, Port{RDMAPort: port, rank: rank}), index
			}
		}
	}
	return found
}

// gid reads one entry of a GID table. Reading the type of an empty one fails.
func (p Ports) gid(portDir, index string) (gid netip.Addr, rank int, ok bool) {
	kind, err := host.ReadAttr(portDir, "gid_attrs/types", index)
	if err != nil {
		return gid, 0, false
	}
	text, err := host.ReadAttr(portDir, "gids", index)
	if err == nil {
		gid, err = netip.ParseAddr(text)
	}
	switch ok = err == nil && !gid.IsUnspecified(); {
	case kind != "RoCE v2":
		return gid, 3, ok
	case gid.Unmap() == p.Prefer:
		return gid, 0, ok
	case gid.Unmap().IsGlobalUnicast():
		return gid, 1, ok
	default:
		return gid, 2, ok
	}
}
