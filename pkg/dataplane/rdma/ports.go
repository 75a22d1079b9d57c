package rdma

import (
	"cmp"
	"errors"
	"io/fs"
	"math/bits"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"fabricbios.io/fabricbios/internal/topology"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// The kernel fills a GID table from the bottom, so after this many empty entries
// the rest are taken to be empty too.
const longestGap = 16

// The ranks of a GID, best first.
const (
	rankPreferred = iota
	rankRoutable
	rankLinkLocal
	rankNotRoCEv2
)

// Ports finds the machine's RDMA ports in sysfs.
type Ports struct {
	// Sysfs is where sysfs is mounted.
	Sysfs string
	// Prefer is the node's address. A RoCE port that has it is used before any other.
	Prefer netip.Addr
}

// A Port is one GID of an active port.
type Port struct {
	agentapi.RDMAPort
	// Node is the verbs device, such as /dev/infiniband/uverbs0.
	Node string
	rank int
}

// List returns one active port for each device, best first.
func (p Ports) List() ([]Port, error) {
	all, err := p.All()
	var best []Port
	for _, port := range all {
		if !slices.ContainsFunc(best, func(other Port) bool { return other.Device == port.Device }) {
			best = append(best, port)
		}
	}
	return best, err
}

// All returns every active port with its best GID, best first.
func (p Ports) All() (ports []Port, _ error) {
	nodes, err := p.nodes()
	if err != nil {
		return nil, err
	}
	for device, node := range nodes {
		for number := 1; number < 256; number++ {
			port := Port{RDMAPort: agentapi.RDMAPort{Device: device, Port: uint8(number)}, Node: node}
			state, err := host.ReadAttr(p.dir(port), "state")
			if err != nil {
				break
			}
			if gids := p.addresses(port); strings.HasSuffix(state, "ACTIVE") && len(gids) > 0 {
				ports = append(ports, slices.MinFunc(gids, byRank))
			}
		}
	}
	if len(ports) == 0 {
		return nil, errors.New("no RDMA device has an active port")
	}
	slices.SortFunc(ports, func(a, b Port) int {
		return cmp.Or(byRank(a, b), cmp.Compare(a.Node, b.Node), cmp.Compare(a.Port, b.Port))
	})
	return ports, nil
}

// Toward returns the port with the GID from which to reach a peer. RoCEv2 needs one of
// the peer's address family, and the longest shared prefix finds the peer's own subnet or VLAN.
func (p Ports) Toward(port Port, peer netip.Addr) Port {
	gids := slices.DeleteFunc(p.addresses(port), func(g Port) bool { return g.rank == rankNotRoCEv2 || g.GID.Is4In6() != peer.Is4In6() })
	if len(gids) == 0 {
		return port
	}
	return slices.MinFunc(gids, func(a, b Port) int {
		return cmp.Or(sharedBits(b.GID, peer)-sharedBits(a.GID, peer), byRank(a, b))
	})
}

func sharedBits(a, b netip.Addr) (n int) {
	theirs := b.As16()
	for i, ours := range a.As16() {
		if n += bits.LeadingZeros8(ours ^ theirs[i]); ours != theirs[i] {
			break
		}
	}
	return n
}

func byRank(a, b Port) int { return a.rank - b.rank }

// nodes returns the verbs node of each device.
func (p Ports) nodes() (map[string]string, error) {
	entries, err := os.ReadDir(filepath.Join(p.Sysfs, "class/infiniband_verbs"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	nodes := map[string]string{}
	for _, uverbs := range entries {
		if name, err := host.ReadAttr(p.Sysfs, "class/infiniband_verbs", uverbs.Name(), "ibdev"); err == nil { // There is also abi_version.
			nodes[name] = filepath.Join("/dev/infiniband", uverbs.Name())
		}
	}
	return nodes, nil
}

func (p Ports) locate(device string) *wire.Device {
	return topology.Locate(p.Sysfs, "class/infiniband", device, "device")
}

func (p Ports) dir(port Port) string {
	return filepath.Join(p.Sysfs, "class/infiniband", port.Device, "ports", strconv.Itoa(int(port.Port)))
}

// addresses returns a port with each of its usable GIDs.
func (p Ports) addresses(port Port) (found []Port) {
	for index, last := 0, 0; index < min(256, last+longestGap); index++ {
		var ok bool
		if port.GID, port.rank, ok = p.gid(p.dir(port), strconv.Itoa(index)); ok {
			port.GIDIndex, last = uint8(index), index
			found = append(found, port)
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
		return gid, rankNotRoCEv2, ok
	case gid.Unmap() == p.Prefer:
		return gid, rankPreferred, ok
	case gid.Unmap().IsGlobalUnicast():
		return gid, rankRoutable, ok
	default:
		return gid, rankLinkLocal, ok
	}
}
