package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	sliceSize = 32 << 20
	podCgroup = "/sys/fs/cgroup/bench"
	daxDriver = "/sys/bus/dax/drivers/device_dax"
)

// A slice is the first 32 MiB of n1's CXL region.
type slice struct{}

func newSlice() transport {
	must(os.MkdirAll(podCgroup, 0o755))
	return slice{}
}

func (slice) close(context.Context) { must(os.Remove(podCgroup)) }

func (slice) request() request {
	return request{provider: n1, resource: "cxl/region0.0", params: wire.Params{Device: &wire.DeviceParams{Cgroup: podCgroup}}}
}

func (slice) attach(_ context.Context, reply wire.AllocReply) path {
	return memoryPath(reply.Binding.Device.Nodes[0].HostPath, func() {})
}

func (slice) byHand(context.Context) path {
	const region = "cd /sys/bus/cxl/devices/region0/dax_region0; "
	name := string(shell(region + fmt.Sprintf(`echo 1 >dax_region/create; read -r name <dax_region/create; echo %d >$name/size
		echo $name >%s/new_id; echo $name >%[2]s/remove_id; echo $name`, sliceSize, daxDriver)))
	return memoryPath("/dev/"+name, func() {
		shell(region + fmt.Sprintf("echo %s >%s/unbind; echo 0 >%[1]s/size; echo %[1]s >dax_region/delete", name, daxDriver))
	})
}

func memoryPath(node string, leave func()) path {
	device := get(os.OpenFile(node, os.O_RDWR, 0))
	memory, data := get(unix.Mmap(int(device.Fd()), 0, sliceSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)), make([]byte, largeIO)
	store := func(n int) (err error) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() {
			if fault := recover(); fault != nil {
				err = fmt.Errorf("%v", fault)
			}
		}()
		copy(memory, data[:n])
		return nil
	}
	return path{
		op:   func() error { return store(smallIO) },
		load: func() float64 { return repeat(largeIO, func() error { return store(largeIO) }) },
		close: func() {
			must(errors.Join(unix.Munmap(memory), device.Close()))
			leave()
		},
	}
}
