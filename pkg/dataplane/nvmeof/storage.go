package nvmeof

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A pool is a directory with these files for each volume. Names have no dots.
const (
	imageSuffix = ".img"
	// The blank mark exists until the first filesystem is made. A volume that was
	// copied in or restored without it is therefore never formatted.
	blankSuffix   = ".blank"
	partialSuffix = ".partial"

	blockSize = 4096
)

// Storage is a provider's pools of file-backed volumes.
type Storage struct {
	dirs    map[string]string
	reserve uint64
	// mu makes a check of free space and its use one step. Pools may share a filesystem.
	mu sync.Mutex
}

// OpenStorage opens pools, given as name and directory. They leave reserve bytes of
// their filesystems free, for the lease store among others.
func OpenStorage(dirs map[string]string, reserve uint64) (*Storage, error) {
	for name, dir := range dirs {
		if _, err := os.ReadDir(dir); err != nil {
			return nil, wire.Errorf(wire.Invalid, "directory of pool %q: %w", name, err)
		}
	}
	return &Storage{dirs: dirs, reserve: reserve}, nil
}

// path returns a volume's path, less the suffix.
func (s *Storage) path(name wire.VolumeName) (string, error) {
	if err := name.Validate(); err != nil {
		return "", err
	}
	dir, ok := s.dirs[name.Pool]
	if !ok {
		return "", wire.Errorf(wire.Invalid, "no pool %q; this provider has %q", name.Pool, slices.Sorted(maps.Keys(s.dirs)))
	}
	return filepath.Join(dir, name.Name), nil
}

// Pools reports the space left in each pool. One that cannot be read has none.
func (s *Storage) Pools() []wire.Pool {
	var pools []wire.Pool
	for _, name := range slices.Sorted(maps.Keys(s.dirs)) {
		free, _ := s.free(name)
		pools = append(pools, wire.Pool{Name: name, Free: free})
	}
	return pools
}

// free counts as used the holes that discards have punched in volumes, since
// their owners may fill them again.
func (s *Storage) free(pool string) (uint64, error) {
	var fsStat unix.Statfs_t
	if err := unix.Statfs(s.dirs[pool], &fsStat); err != nil {
		return 0, &fs.PathError{Op: "statfs", Path: s.dirs[pool], Err: err}
	}
	volumes, err := s.volumesIn(pool)
	if err != nil {
		return 0, err
	}
	promised := s.reserve
	for _, v := range volumes {
		var stat unix.Stat_t
		if unix.Stat(filepath.Join(s.dirs[pool], v.Name+imageSuffix), &stat) == nil {
			promised += uint64(max(0, stat.Size-stat.Blocks*512))
		}
	}
	available := fsStat.Bavail * uint64(fsStat.Bsize)
	return available - min(available, promised), nil
}

func (s *Storage) volumesIn(pool string) ([]wire.VolumeName, error) {
	entries, err := os.ReadDir(s.dirs[pool])
	var volumes []wire.VolumeName
	for _, entry := range entries {
		name, ok := strings.CutSuffix(entry.Name(), imageSuffix)
		if v := (wire.VolumeName{Pool: pool, Name: name}); ok && v.Validate() == nil {
			volumes = append(volumes, v)
		}
	}
	return volumes, err
}

// Stat describes a volume.
func (s *Storage) Stat(name wire.VolumeName) (wire.Volume, error) {
	path, err := s.path(name)
	if err != nil {
		return wire.Volume{}, err
	}
	image, err := os.Stat(path + imageSuffix)
	if errors.Is(err, fs.ErrNotExist) {
		return wire.Volume{}, wire.Errorf(wire.NotFound, "no volume %q in pool %q", name.Name, name.Pool)
	}
	if err != nil {
		return wire.Volume{}, err
	}
	_, err = os.Stat(path + blankSuffix)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return wire.Volume{}, err
	}
	return wire.Volume{Name: name, Size: uint64(image.Size()), Formatted: err != nil}, nil
}

// Create makes a volume that reads as zeros, with all of its space allocated. If
// the volume exists, Create returns it as it is, whatever its size.
func (s *Storage) Create(_ context.Context, name wire.VolumeName, size uint64) (wire.Volume, error) {
	path, err := s.path(name)
	if err != nil {
		return wire.Volume{}, err
	}
	if size == 0 || size%blockSize != 0 || size > math.MaxInt64 {
		return wire.Volume{}, wire.Errorf(wire.Invalid, "size is %d; want a positive multiple of %d", size, blockSize)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if v, err := s.Stat(name); !errors.Is(err, wire.NotFound) {
		return v, err
	}
	if err := removeIfPresent(path + partialSuffix); err != nil {
		return wire.Volume{}, err
	}
	free, err := s.free(name.Pool)
	if err != nil {
		return wire.Volume{}, err
	}
	if size > free {
		return wire.Volume{}, wire.Errorf(wire.Exhausted, "pool %q has %d bytes free, and the volume needs %d", name.Pool, free, size)
	}
	if err := allocate(path, size); err != nil {
		return wire.Volume{}, errors.Join(err, removeIfPresent(path+partialSuffix))
	}
	return s.Stat(name)
}

func allocate(path string, size uint64) error {
	f, err := os.OpenFile(path+partialSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	err = os.NewSyscallError("fallocate", unix.Fallocate(int(f.Fd()), 0, 0, int64(size)))
	if errors.Is(err, unix.ENOSPC) {
		err = wire.Errorf(wire.Exhausted, "%w", err)
	}
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := atomicfile.Write(path+blankSuffix, nil, 0o600); err != nil {
		return err
	}
	if err := os.Rename(path+partialSuffix, path+imageSuffix); err != nil {
		return err
	}
	return atomicfile.SyncDir(filepath.Dir(path))
}

// MarkFormatted durably removes a volume's blank mark.
func (s *Storage) MarkFormatted(name wire.VolumeName) error { return s.remove(name, blankSuffix) }

// Delete removes a volume and its data. A volume that does not exist is no error.
func (s *Storage) Delete(name wire.VolumeName) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.remove(name, blankSuffix, partialSuffix, imageSuffix)
}

func (s *Storage) remove(name wire.VolumeName, suffixes ...string) error {
	path, err := s.path(name)
	if err != nil {
		return err
	}
	for _, suffix := range suffixes {
		if err := removeIfPresent(path + suffix); err != nil {
			return err
		}
	}
	return atomicfile.SyncDir(filepath.Dir(path))
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
