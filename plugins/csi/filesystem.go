package csi

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"os/exec"
)

type filesystem struct {
	name    string
	minSize int64
	// mkfs does not discard, which would give a file's space back to its pool.
	mkfs    []string
	options []string
	// whole reports whether the start of a disk shows that mkfs has finished.
	whole func(head []byte) bool
	// grow returns the command that fills the disk, and does nothing if it is full.
	grow func(disk, mountPoint string) []string
}

var ext4 = &filesystem{
	name: "ext4", minSize: minSize,
	mkfs: []string{"mkfs.ext4", "-q", "-F", "-m0", "-E", "nodiscard"},
	// The superblock is written last.
	whole: func(head []byte) bool { return binary.LittleEndian.Uint16(head[1024+0x38:]) == 0xef53 },
	grow:  func(disk, _ string) []string { return []string{"resize2fs", disk} },
}

var xfs = &filesystem{
	name: "xfs", minSize: 300 << 20,
	mkfs: []string{"mkfs.xfs", "-q", "-K"},
	// A clone has the UUID of its source, and so has the dead mount of a lost lease.
	options: []string{"nouuid"},
	// sb_inprogress is cleared last.
	whole: func(head []byte) bool { return bytes.HasPrefix(head, []byte("XFSB")) && head[126] == 0 },
	grow:  func(_, mountPoint string) []string { return []string{"xfs_growfs", "-d", mountPoint} },
}

var filesystems = map[string]*filesystem{ext4.name: ext4, xfs.name: xfs}

// run lets a command finish even if its caller gives up, so that it leaves no half of a filesystem.
func run(ctx context.Context, command []string) error {
	if output, err := exec.CommandContext(context.WithoutCancel(ctx), command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", command[0], err, bytes.TrimSpace(output))
	}
	return nil
}
