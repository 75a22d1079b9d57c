package ledger

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestChurnKeepsTheFileSmallAndItsRecordsWhole(t *testing.T) {
	dir, want := t.TempDir(), map[wire.LeaseID][]byte{}
	l, err := Open(dir)
	check.OK(t, err)
	defer l.Close()
	for i := range 20000 {
		id := wire.LeaseID{byte(i % 251)}
		if want[id] = bytes.Repeat([]byte{byte(i)}, 500); i%3 == 0 {
			delete(want, id)
		}
		check.OK(t, l.Set(id, want[id]))
	}
	got, err := Read(dir)
	check.OK(t, err)
	check.Equal(t, got, want)
	info, err := os.Stat(filepath.Join(dir, fileName))
	check.OK(t, err)
	check.Equal(t, info.Size() < 2*slack, true)
}

// Whatever is in the file, a record that is set afterwards is read back beside what was readable.
func FuzzLedger(f *testing.F) {
	whole := append(encode(wire.LeaseID{1}, []byte("first")), encode(wire.LeaseID{2}, []byte("second"))...)
	f.Add(whole)
	f.Add(whole[:len(whole)-1])
	f.Add(append(make([]byte, headerSize+3), whole...))
	f.Fuzz(func(t *testing.T, data []byte) {
		dir := t.TempDir()
		check.OK(t, os.WriteFile(filepath.Join(dir, fileName), data, 0o600))
		want, err := Read(dir)
		check.OK(t, err)
		l, err := Open(dir)
		check.OK(t, err)
		defer l.Close()
		want[wire.LeaseID{9}] = []byte("new")
		check.OK(t, l.Set(wire.LeaseID{9}, []byte("new")))
		got, err := l.All()
		check.OK(t, err)
		check.Equal(t, got, want)
	})
}
