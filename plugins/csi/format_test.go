package csi

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
)

func newDisk(t *testing.T, content []byte) (path string, unchanged func() bool) {
	t.Helper()
	if _, err := exec.LookPath("mkfs.ext4"); err != nil {
		check.Skip(t, "needs mkfs.ext4")
	}
	path = filepath.Join(t.TempDir(), "disk")
	check.OK(t, os.WriteFile(path, content, 0o600))
	direct, err := os.OpenFile(path, unix.O_DIRECT, 0)
	if err != nil {
		check.Skip(t, "needs a temporary directory that supports O_DIRECT")
	}
	check.OK(t, direct.Close())
	return path, func() bool { return bytes.Equal(read(t, path), content) }
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	check.OK(t, err)
	return data
}

func TestABlankDiskIsFormattedOnce(t *testing.T) {
	disk, unchanged := newDisk(t, make([]byte, minSize))
	check.OK(t, formatIfBlank(t.Context(), disk, ext4))
	check.Equal(t, unchanged(), false)

	disk, unchanged = newDisk(t, read(t, disk))
	check.OK(t, formatIfBlank(t.Context(), disk, ext4))
	check.Equal(t, unchanged(), true)
}

func TestADiskThatHoldsDataIsNeverFormatted(t *testing.T) {
	for _, offset := range []int{0, probeSize - 1, minSize - 1} {
		content := make([]byte, minSize)
		content[offset] = 1
		disk, unchanged := newDisk(t, content)
		check.Says(t, formatIfBlank(t.Context(), disk, ext4), "holds data")
		check.Equal(t, unchanged(), true)
	}
}

func TestAnotherFilesystemOrHalfOfOneIsRefused(t *testing.T) {
	disk, _ := newDisk(t, make([]byte, minSize))
	check.OK(t, formatIfBlank(t.Context(), disk, ext4))
	unfinished := make([]byte, minSize)
	unfinished[copy(unfinished, "XFSB")+122] = 1
	for _, content := range [][]byte{read(t, disk), unfinished} {
		disk, unchanged := newDisk(t, content)
		check.Says(t, formatIfBlank(t.Context(), disk, xfs), "no xfs filesystem")
		check.Equal(t, unchanged(), true)
	}
}

func TestADiskThatCannotBeReadIsNeverFormatted(t *testing.T) {
	short, unchanged := newDisk(t, make([]byte, probeSize/2))
	for _, disk := range []string{short, short + "-missing"} {
		check.Says(t, formatIfBlank(t.Context(), disk, ext4), "cannot be read")
	}
	check.Equal(t, unchanged(), true)
}
