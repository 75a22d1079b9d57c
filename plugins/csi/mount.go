package csi

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/mount-utils"
)

// mountsAt reads the mount table, because a dead filesystem fails every call on its own path.
func mountsAt(path string) ([]mount.MountInfo, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	// The table writes a space, a tab, a newline and a backslash in octal.
	point := strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`).Replace(filepath.Join(parent, filepath.Base(path)))
	all, err := mount.ParseMountInfo("/proc/self/mountinfo")
	return slices.DeleteFunc(all, func(m mount.MountInfo) bool { return m.MountPoint != point }), err
}

// mountedFrom reports whether path shows the filesystem of disk.
func mountedFrom(path, disk string) (bool, error) {
	var stat unix.Stat_t
	if err := unix.Stat(disk, &stat); err != nil {
		return false, &fs.PathError{Op: "stat", Path: disk, Err: err}
	}
	mounts, err := mountsAt(path)
	if len(mounts) == 0 {
		return false, err
	}
	top := mounts[len(mounts)-1]
	return unix.Mkdev(uint32(top.Major), uint32(top.Minor)) == stat.Rdev, nil
}

// mount makes path show the filesystem of disk, in place of an earlier lease's dead one.
func (s *nodeService) mount(source, path, disk string, options []string) error {
	if mounted, err := mountedFrom(path, disk); mounted || err != nil {
		return err
	}
	if err := unmount(path); err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o750); err != nil {
		return err
	}
	if err := s.mounter.Mount(source, path, fsType, options); err != nil {
		// A read-only bind takes two steps, and the first alone would be writable.
		return errors.Join(err, unmount(path))
	}
	return nil
}

// flush writes out the filesystem at path. Unmounting would not, if some other mount
// namespace still had a copy of the mount.
func flush(path string) error {
	if mounts, err := mountsAt(path); len(mounts) == 0 {
		return err
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
}

func unmount(path string) error {
	for {
		if mounts, err := mountsAt(path); len(mounts) == 0 {
			return err
		}
		if err := unix.Unmount(path, 0); err != nil {
			return &fs.PathError{Op: "unmount", Path: path, Err: err}
		}
	}
}

func unmountAndRemove(path string) error {
	if err := unmount(path); err != nil {
		return err
	}
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
