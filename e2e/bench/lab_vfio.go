package main

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const vfioDir = "/sys/class/net/eth1/device/virtfn6"

// These are from linux/vfio.h.
const (
	vfioSetIOMMU, vfioSetContainer, vfioGetDevice, vfioGetRegion = 0x3b66, 0x3b68, 0x3b6a, 0x3b6c
	vfioType1v2                                                  = 3
)

type vfioRegion struct {
	size, _, _, _ uint32
	_, offset     uint64
}

func ioctl[T any](fd int, request uintptr, argument *T) int {
	result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(argument)))
	if errno != 0 {
		panic(fmt.Sprintf("ioctl %#x: %v", request, errno))
	}
	return int(result)
}

// registerPath reads the status register of a VF. The VF stays open until the process ends.
func registerPath() path {
	open := func(name string) int { return get(unix.Open("/dev/vfio/"+name, unix.O_RDWR, 0)) }
	container, group := open("vfio"), open(filepath.Base(get(os.Readlink(vfioDir+"/iommu_group"))))
	must(unix.IoctlSetPointerInt(group, vfioSetContainer, container))
	must(unix.IoctlSetInt(container, vfioSetIOMMU, vfioType1v2))
	vf := ioctl(group, vfioGetDevice, get(unix.BytePtrFromString(vfAddress(vfioDir))))
	bar0 := vfioRegion{size: uint32(unsafe.Sizeof(vfioRegion{}))}
	ioctl(vf, vfioGetRegion, &bar0)
	status := (*uint32)(unsafe.Pointer(&get(unix.Mmap(vf, int64(bar0.offset), smallIO, unix.PROT_READ, unix.MAP_SHARED))[8]))
	read := func() error {
		if value := atomic.LoadUint32(status); value == 0 || value == math.MaxUint32 {
			return fmt.Errorf("the status is %#x", value)
		}
		return nil
	}
	const reads = 1024
	return path{op: read, load: func() float64 {
		return repeat(4*reads, func() (err error) {
			for i := 0; i < reads && err == nil; i++ {
				err = read()
			}
			return err
		})
	}}
}
