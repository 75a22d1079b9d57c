package rdma

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From <rdma/rdma_netlink.h>: the kernel's own list of RDMA objects, as `rdma resource` shows it.
const (
	nldevGetQP = 5<<10 | 10
	nldevGetPD = 5<<10 | 14

	attrDeviceIndex = 1
	attrPortIndex   = 3
	attrQPNumber    = 21
	attrPID         = 28
	attrPDNumber    = 60
)

// An object is the 32-bit attributes of a queue pair or protection domain.
type object map[uint16]uint32

// lookUp returns the object that keys name, or nil if the kernel has none.
func (p Ports) lookUp(device string, command int, keys object) (object, error) {
	if _, err := os.Stat(filepath.Join(p.Sysfs, "class/infiniband", device)); errors.Is(err, fs.ErrNotExist) {
		return nil, nil // A device takes its objects with it.
	}
	link, err := netlink.RdmaLinkByName(device)
	if err != nil {
		return nil, fmt.Errorf("find %s: %w", device, err)
	}
	request := nl.NewNetlinkRequest(command, 0)
	request.AddData(nl.NewRtAttr(attrDeviceIndex, nl.Uint32Attr(link.Attrs.Index)))
	for key, value := range keys {
		request.AddData(nl.NewRtAttr(int(key), nl.Uint32Attr(value)))
	}
	messages, err := request.Execute(unix.NETLINK_RDMA, 0)
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read the resources of %s: %w", device, err)
	}
	found := object{}
	for _, message := range messages {
		attrs, err := nl.ParseRouteAttr(message)
		if err != nil {
			return nil, fmt.Errorf("read the resources of %s: %w", device, err)
		}
		for _, attr := range attrs {
			if len(attr.Value) == 4 {
				found[attr.Attr.Type] = binary.NativeEndian.Uint32(attr.Value)
			}
		}
	}
	return found, nil
}
