package cxl

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/pkg/host"
)

const (
	daxDriver = "/sys/bus/dax/drivers/device_dax"
	zeroChunk = 2 << 20
)

// A daxDevice is the directory of one in sysfs.
type daxDevice string

func (d daxDevice) name() string { return filepath.Base(string(d)) }

func (d daxDevice) node() string { return filepath.Join("/dev", d.name()) }

func (d daxDevice) number() (n cgroup.Device, _ error) {
	text, err := host.ReadAttr(string(d), "dev")
	if err == nil {
		_, err = fmt.Sscanf(text, "%d:%d", &n.Major, &n.Minor)
	}
	return n, err
}

// create makes a DAX device for the slice. An old one is never used again: binding it
// would bring the descriptors and mappings of its last holder back to life.
// The kernel names only the region's latest device, so calls must take turns.
func (s slice) create() (daxDevice, error) {
	if err := host.WriteAttr("1", s.Region.dax("dax_region/create")); err != nil {
		return "", err
	}
	name, err := host.ReadAttr(s.Region.dax("dax_region/create"))
	if err != nil {
		return "", err
	}
	d := daxDevice(s.Region.dax(name))
	if err := host.WriteAttr(fmt.Sprintf("%x-%x", s.Span.Start, s.Span.Start+s.Span.Length-1), string(d), "mapping"); err != nil {
		return "", errors.Join(err, d.remove())
	}
	// The device matches kmem, which would make it system RAM for good. new_id binds it here instead.
	if err := errors.Join(host.WriteAttr(name, daxDriver, "new_id"), host.WriteAttr(name, daxDriver, "remove_id")); err != nil {
		return "", fmt.Errorf("bind %s, which needs the module device_dax: %w", name, err)
	}
	if _, err := os.Stat(filepath.Join(daxDriver, name)); err != nil {
		return "", fmt.Errorf("device_dax refused %s; see the kernel's log: %w", name, err)
	}
	return d, nil
}

// device returns the DAX device that has exactly the slice, or "".
func (s slice) device() (daxDevice, error) {
	devices, err := s.Region.devices()
	return devices[s.Span], err
}

// zero clears the device. Poisoned memory is an error rather than the daemon's end.
func (d daxDevice) zero(ctx context.Context, length uint64) (err error) {
	f, err := os.OpenFile(d.node(), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	memory, err := unix.Mmap(int(f.Fd()), 0, int(length), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("zero %s: %v", d.name(), fault)
		}
		err = errors.Join(err, unix.Munmap(memory))
	}()
	for chunk := range slices.Chunk(memory, zeroChunk) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		clear(chunk)
	}
	return nil
}

// unbind unmaps the device from every process. Linux does not wait for a page that is
// pinned: DMA to it goes on, and its release later can crash the kernel.
func (d daxDevice) unbind() error {
	if err := host.WriteAttr(d.name(), daxDriver, "unbind"); !host.IsGone(err) {
		return err
	}
	return nil
}

// remove gives the range of an unbound device back to the region.
func (d daxDevice) remove() error {
	if err := host.WriteAttr("0", string(d), "size"); err != nil {
		return err
	}
	return host.WriteAttr(d.name(), filepath.Dir(string(d)), "dax_region/delete")
}
