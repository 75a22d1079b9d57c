package nvmeof

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func newStorage(t *testing.T, reserve uint64) *Storage {
	t.Helper()
	s, err := OpenStorage(map[string]string{"default": t.TempDir()}, reserve)
	check.OK(t, err)
	return s
}

func TestVolumeLife(t *testing.T) {
	s, name := newStorage(t, 0), wire.VolumeName{Pool: "default", Name: "v"}
	image := filepath.Join(s.dirs["default"], "v.img")
	create := func(size uint64) wire.Volume {
		v, err := s.Create(t.Context(), name, size)
		check.OK(t, err)
		return v
	}

	check.Equal(t, create(1<<20), wire.Volume{Name: name, Size: 1 << 20})
	check.OK(t, os.WriteFile(image, []byte("data"), 0o600))
	check.OK(t, s.MarkFormatted(name))
	check.Equal(t, create(2<<20), wire.Volume{Name: name, Size: 4, Formatted: true}) // A repeat touches nothing.

	for range 2 {
		check.OK(t, s.Delete(name))
	}
	left, err := list(s.dirs["default"])
	check.OK(t, err)
	check.Equal(t, left, nil)

	create(1 << 20)
	data, err := os.ReadFile(image)
	check.OK(t, err)
	check.Equal(t, string(data), string(make([]byte, 1<<20)))
}

func TestACopiedInVolumeCountsAsFormatted(t *testing.T) {
	s := newStorage(t, 0)
	check.OK(t, os.WriteFile(filepath.Join(s.dirs["default"], "restored.img"), make([]byte, blockSize), 0o600))
	v, err := s.Stat(wire.VolumeName{Pool: "default", Name: "restored"})
	check.OK(t, err)
	check.Equal(t, v.Formatted, true)
}

func TestPoolKeepsItsReserveAndItsPromises(t *testing.T) {
	name := wire.VolumeName{Pool: "default", Name: "v"}
	_, err := newStorage(t, math.MaxInt64).Create(t.Context(), name, blockSize)
	check.Is(t, err, wire.Exhausted)

	s := newStorage(t, 0)
	var fs unix.Statfs_t
	check.OK(t, unix.Statfs(s.dirs["default"], &fs))
	sparse := filepath.Join(s.dirs["default"], "sparse.img")
	check.OK(t, os.WriteFile(sparse, nil, 0o600))
	check.OK(t, os.Truncate(sparse, int64(fs.Blocks)*fs.Bsize))
	_, err = s.Create(t.Context(), name, blockSize)
	check.Is(t, err, wire.Exhausted)
}

func TestNamesNeverReachAPath(t *testing.T) {
	s := newStorage(t, 0)
	for _, name := range []wire.VolumeName{{Pool: "default", Name: "../v"}, {Pool: "default", Name: "v.blank"}, {Pool: "default"}, {Pool: "other", Name: "v"}} {
		_, err := s.Create(t.Context(), name, blockSize)
		check.Is(t, err, wire.Invalid)
		check.Is(t, s.Delete(name), wire.Invalid)
	}
}

func TestConnectStringTakesNoInjection(t *testing.T) {
	id := wire.LeaseID{1}
	good := wire.NVMeBinding{NQN: subsystemNQN(id), HostNQN: hostNQN(id), Address: "192.0.2.1", Port: 4420}
	_, err := connectOptions(good, 0)
	check.OK(t, err)
	for _, forge := range []func(*wire.NVMeBinding){
		func(b *wire.NVMeBinding) { b.NQN += ",tls" },
		func(b *wire.NVMeBinding) { b.HostNQN += "\nnqn=x" },
		func(b *wire.NVMeBinding) { b.Address = "fe80::1%x,tls" },
		func(b *wire.NVMeBinding) { b.Transport = 9 },
	} {
		b := good
		forge(&b)
		_, err := connectOptions(b, 0)
		check.Is(t, err, wire.Invalid)
	}
}
