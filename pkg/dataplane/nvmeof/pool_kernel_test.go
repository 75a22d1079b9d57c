//go:build lab

package nvmeof

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"os"
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

const mib = 1 << 20

// A smallPool has room for a few volumes, on a loop device.
type smallPool struct {
	*Storage
	t *testing.T
}

func newLoop(t *testing.T, size string) string {
	t.Helper()
	file := filepath.Join(t.TempDir(), "disk")
	loop := shell(t, "truncate -s "+size+" "+file+"; losetup --find --show "+file)
	t.Cleanup(func() { shell(t, "losetup --detach "+loop) })
	return loop
}

func newThinPool(t *testing.T) smallPool {
	t.Helper()
	shell(t, "vgcreate test "+newLoop(t, "128M")+"; lvcreate --size 64M --zero y --thinpool thin test")
	t.Cleanup(func() { shell(t, "vgremove --force test") })
	s, err := OpenStorage(nil, 0)
	check.OK(t, err)
	check.OK(t, s.AddThinPool("p", "test/thin", []string{"lvm"}))
	return smallPool{s, t}
}

func newDirectoryPool(t *testing.T, mkfs string) smallPool {
	t.Helper()
	dir, loop := t.TempDir(), newLoop(t, "320M")
	shell(t, mkfs+" "+loop+"; mount "+loop+" "+dir)
	t.Cleanup(func() { shell(t, "umount "+dir) })
	all, err := directory{dir: dir}.free()
	check.OK(t, err)
	s, err := OpenStorage(map[string]string{"p": dir}, all-65*mib)
	check.OK(t, err)
	return smallPool{s, t}
}

func named(name string) wire.VolumeName { return wire.VolumeName{Pool: "p", Name: name} }

func (p smallPool) device(name string) string {
	check.OK(p.t, p.pools["p"].activate(name))
	return p.pools["p"].device(name)
}

func (p smallPool) write(data []byte) {
	f, err := os.OpenFile(p.device("v"), os.O_WRONLY, 0)
	check.OK(p.t, err)
	defer f.Close()
	_, err = f.Write(data)
	check.OK(p.t, err)
	check.OK(p.t, f.Sync())
}

// holds checks that a volume has data, and then zeros up to size.
func (p smallPool) holds(name string, data []byte, size int) {
	p.t.Helper()
	got, err := os.ReadFile(p.device(name))
	check.OK(p.t, err)
	if want := append(bytes.Clone(data), make([]byte, size-len(data))...); !bytes.Equal(got, want) {
		p.t.Fatalf("%s has %d bytes with the sum %x, want %d with %x", name, len(got), sha256.Sum256(got), size, sha256.Sum256(want))
	}
}

func (p smallPool) made(want wire.Volume) func(wire.Volume, error) {
	return func(got wire.Volume, err error) {
		p.t.Helper()
		check.OK(p.t, err)
		check.Equal(p.t, got, want)
	}
}

func random(n int) []byte {
	data := make([]byte, n)
	rand.Read(data)
	return data
}

func TestKernelPools(t *testing.T) {
	t.Run("thin", func(t *testing.T) { newThinPool(t).exercise() })
	t.Run("xfs", func(t *testing.T) { newDirectoryPool(t, "mkfs.xfs -q").exercise() })
}

// exercise needs a pool of 64 MiB.
func (p smallPool) exercise() {
	t, first, second := p.t, random(12*mib), random(12*mib)
	p.made(wire.Volume{Name: named("v"), Size: 12 * mib})(p.Create(t.Context(), named("v"), 12*mib))
	p.write(first)

	for range 2 { // The repeat must not take it again.
		snapshot, err := p.Snapshot(wire.SnapshotRequest{Name: named("snapshot"), Volume: "v"})
		check.OK(t, err)
		check.Equal(t, []any{snapshot.Size, snapshot.TakenAt.Year() > 2000}, []any{uint64(12 * mib), true})
		p.write(second)
	}
	restore := wire.CloneRequest{Name: named("restored"), Source: wire.Source{Name: "snapshot", Snapshot: true}, Size: 16 * mib}
	p.made(wire.Volume{Name: named("restored"), Size: 16 * mib, Formatted: true})(p.Clone(restore))
	p.made(wire.Volume{Name: named("clone"), Size: 12 * mib, Formatted: true})(p.Clone(wire.CloneRequest{Name: named("clone"), Source: wire.Source{Name: "v"}}))

	// The pool is now promised, though little of it is used.
	_, createErr := p.Create(t.Context(), named("more"), 16*mib)
	_, growErr := p.Grow(named("v"), 28*mib)
	restore.Name = named("more")
	_, cloneErr := p.Clone(restore)
	for _, err := range []error{createErr, growErr, cloneErr} {
		check.Is(t, err, wire.Exhausted)
	}
	p.write(first)

	check.OK(t, p.DeleteSnapshot(named("snapshot")))
	check.OK(t, p.Delete(named("v")))
	check.OK(t, p.MarkFormatted(named("clone")))
	p.made(wire.Volume{Name: named("clone"), Size: 20 * mib, Formatted: true})(p.Grow(named("clone"), 20*mib))
	p.holds("restored", first, 16*mib)
	p.holds("clone", second, 20*mib)

	// A small write makes a thin volume take a whole chunk, which a deleted one has used.
	check.OK(t, p.Delete(named("clone")))
	p.made(wire.Volume{Name: named("v"), Size: 12 * mib})(p.Create(t.Context(), named("v"), 12*mib))
	p.write(first[:blockSize])
	p.holds("v", first[:blockSize], 12*mib)
	check.OK(t, p.MarkFormatted(named("v")))
	p.made(wire.Volume{Name: named("v"), Size: 12 * mib, Formatted: true})(p.Stat(named("v")))
}

func TestKernelPoolWithoutReflinksSaysSo(t *testing.T) {
	p := newDirectoryPool(t, "mkfs.ext4 -q")
	_, err := p.Create(t.Context(), named("v"), 12*mib)
	check.OK(t, err)
	_, err = p.Snapshot(wire.SnapshotRequest{Name: named("s"), Volume: "v"})
	check.Says(t, err, wire.Unsupported.Error(), "reflinks")
	check.Equal(t, shell(t, "cd "+filepath.Dir(p.device("v"))+"; echo *"), "lost+found v.blank v.img")
}

func TestKernelThinPoolLeavesOthersAloneAndMustZero(t *testing.T) {
	p := newThinPool(t)
	shell(t, "lvcreate --thin --virtualsize 16M --name vol.foreign test/thin")
	check.OK(t, p.Delete(named("foreign")))
	check.Equal(t, p.Pools(), []wire.Pool{{Name: "p", Free: 48 * mib}})

	shell(t, "lvs test/vol.foreign; lvchange --zero n test/thin")
	check.OK(t, p.AddThinPool("p", "test/thin", []string{"lvm"})) // As a restart would.
	_, err := p.Create(t.Context(), named("v"), 16*mib)
	check.Says(t, err, "lvchange --zero y")
}
