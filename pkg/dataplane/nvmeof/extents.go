package nvmeof

import (
	"io/fs"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/fiemap.h and linux/fs.h.
const (
	fiemapIoctl  = 0xc020660b
	extentShared = 0x2000
)

type fiemap struct {
	start, length           uint64
	flags, mapped, count, _ uint32
	extents                 [512]extent
}

type extent struct {
	logical, physical, length uint64
	_                         [2]uint64
	flags                     uint32
	_                         [3]uint32
}

// unowned returns how much more space a file takes once all of it is rewritten: its
// holes, such as discards leave, and what it shares with a snapshot or a clone.
func unowned(path string) (uint64, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &stat); err != nil {
		return 0, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	var owned uint64
	for m := new(fiemap); ; {
		m.length, m.count = math.MaxUint64-m.start, uint32(len(m.extents))
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), fiemapIoctl, uintptr(unsafe.Pointer(m))); {
		case errno == unix.EOPNOTSUPP:
			return uint64(max(0, stat.Size-stat.Blocks*512)), nil
		case errno != 0:
			return 0, &fs.PathError{Op: "FIEMAP", Path: path, Err: errno}
		}
		for _, e := range m.extents[:m.mapped] {
			if m.start = e.logical + e.length; e.flags&extentShared == 0 {
				owned += e.length
			}
		}
		if m.mapped < m.count {
			return uint64(stat.Size) - min(uint64(stat.Size), owned), nil
		}
	}
}
