package gpu

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A device is a whole GPU, or a partition of one that its driver keeps apart.
type device struct {
	name   string
	driver driver
	// board is the PCI address of what a fault breaks and a reset resets.
	board string
	// aliases are what else a selector may call it.
	aliases []string
	memory  uint64
	access  wire.GPUAccess
	info    *wire.Device
	// own are the nodes that lead to this device alone, and shared those that all users of the driver need.
	own, shared []wire.DeviceNode
	files       []wire.DriverFile
	// missing says which nodes could not be found.
	missing error
	// selfTest are the arguments of SelfTest.
	selfTest []string
}

// A driver is one vendor's.
type driver interface {
	// list returns the devices that it can, and why there are not more.
	list() ([]device, error)
	// processes returns the PIDs that have a context on a device.
	processes(device) ([]int, error)
	// faults returns the hardware faults since the last call, by board.
	faults() map[string]error
	reset(ctx context.Context, d device) error
}

func (d device) numbers() []cgroup.Device {
	numbers := make([]cgroup.Device, len(d.own))
	for i, node := range d.own {
		numbers[i] = cgroup.Device{Major: node.Major, Minor: node.Minor}
	}
	return numbers
}

// An installation is the file tree of a driver, which may not be in our mount namespace.
type installation struct {
	// hostRoot is where we find the host's root, and dir is the tree's path on the host.
	hostRoot, dir string
}

// path returns where we find one of the tree's files.
func (in installation) path(name string) string { return filepath.Join(in.hostRoot, in.dir, name) }

// nodes returns those of the device nodes that exist.
func (in installation) nodes(paths ...string) (nodes []wire.DeviceNode, missing error) {
	for _, path := range paths {
		number, err := cgroup.DeviceAt(in.path(path))
		if missing = errors.Join(missing, err); err == nil {
			node := number.Node(path)
			node.HostPath = filepath.Join(in.dir, path)
			nodes = append(nodes, node)
		}
	}
	return nodes, missing
}

// run runs a program with the tree as its root, where the driver's libraries find one another.
func (in installation) run(ctx context.Context, argv ...string) error {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	if cmd.Dir, cmd.WaitDelay = "/", time.Second; in.path("/") != "/" {
		cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: in.path("/")}
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %.512q", err, output)
	}
	return nil
}
