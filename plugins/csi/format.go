package csi

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// Every common filesystem, partition table and RAID label shows within this much of either end.
	probeSize = 1 << 20

	ext4MagicOffset = 1024 + 0x38
	ext4Magic       = 0xef53
)

// formatIfBlank gives a volume that was never mounted its filesystem.
//
// It does not ask blkid, which reports an unreadable device as blank, and a lease
// that has just ended makes exactly that device.
func formatIfBlank(ctx context.Context, disk string) error {
	head, tail, err := readEnds(disk)
	switch blank := make([]byte, probeSize); {
	case err != nil:
		return fmt.Errorf("will not format a volume that cannot be read: %w", err)
	case binary.LittleEndian.Uint16(head[ext4MagicOffset:]) == ext4Magic:
		return nil // mkfs writes the superblock last, so an earlier one finished.
	case !bytes.Equal(head, blank) || !bytes.Equal(tail, blank):
		return status.Error(codes.FailedPrecondition, "will not format a volume that holds data but no ext4 filesystem")
	}
	// A cancelled mkfs would leave exactly such a volume. Discards would give the
	// volume's space back to its pool.
	mkfs := exec.CommandContext(context.WithoutCancel(ctx), "mkfs.ext4", "-q", "-F", "-m0", "-E", "nodiscard", disk)
	if output, err := mkfs.CombinedOutput(); err != nil {
		return fmt.Errorf("mkfs.ext4: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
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
