package csi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Every common filesystem, partition table and RAID label shows within this much of either end.
const probeSize = 1 << 20

// formatIfBlank gives a volume that was never mounted its filesystem.
//
// It does not ask blkid, which reports an unreadable device as blank, and a lease
// that has just ended makes exactly that device.
func formatIfBlank(ctx context.Context, disk string, fs *filesystem) error {
	head, tail, err := readEnds(disk)
	switch blank := make([]byte, probeSize); {
	case err != nil:
		return fmt.Errorf("will not format a volume that cannot be read: %w", err)
	case fs.whole(head):
		return nil // An earlier call got this far.
	case !bytes.Equal(head, blank) || !bytes.Equal(tail, blank):
		return status.Errorf(codes.FailedPrecondition, "will not format a volume that holds data but no %s filesystem", fs.name)
	}
	return run(ctx, slices.Concat(fs.mkfs, []string{disk}))
}

// readEnds reads past the page cache, which could answer for a disk that is gone.
func readEnds(disk string) (head, tail []byte, _ error) {
	f, err := os.OpenFile(disk, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, nil, err
	}
	aligned, err := unix.Mmap(-1, 0, 2*probeSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, nil, os.NewSyscallError("mmap", err)
	}
	_, headErr := f.ReadAt(aligned[:probeSize], 0)
	_, tailErr := f.ReadAt(aligned[probeSize:], size-probeSize)
	ends := bytes.Clone(aligned)
	return ends[:probeSize], ends[probeSize:], errors.Join(headErr, tailErr, unix.Munmap(aligned))
}
