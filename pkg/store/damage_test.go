package store_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestADatabaseThatLostAPageOpensWholeOrIsCalledDamaged(t *testing.T) {
	const records, page = 200, 4096
	path := filepath.Join(t.TempDir(), "db")
	db, err := store.Open(path)
	check.OK(t, err)
	var changes []store.Change
	for i := range records {
		changes = append(changes, set("b", fmt.Sprint(i), fmt.Sprintf("%300d", i)))
	}
	// The second commit is for bbolt, which goes back by one if the latest is unreadable.
	check.OK(t, errors.Join(db.Submit(changes...)(), db.Submit(set("c", "k", "v"))(), db.Close()))
	whole, err := os.ReadFile(path)
	check.OK(t, err)

	damaged := 0
	for at := 0; at < len(whole); at += page {
		zeroed := slices.Clone(whole)
		clear(zeroed[at : at+page])
		for _, data := range [][]byte{whole[:at+100], zeroed} {
			check.OK(t, errors.Join(os.Remove(path), os.WriteFile(path, data, 0o600)))
			db, err := store.Open(path)
			if errors.Is(err, store.ErrDamaged) {
				damaged++
				continue
			}
			check.OK(t, err)
			found := 0
			check.OK(t, errors.Join(db.Each("b", func([]byte) error { found++; return nil }), db.Close()))
			check.Equal(t, found, records)
		}
	}
	check.Equal(t, damaged > records*300/page, true)
}

// Whatever is in the file, a deadline that is set afterwards is read back, and spoils no other.
func FuzzDeadlines(f *testing.F) {
	f.Add(make([]byte, 100))
	f.Fuzz(func(t *testing.T, data []byte) {
		path := filepath.Join(t.TempDir(), "deadlines")
		check.OK(t, os.WriteFile(path, data, 0o600))
		d, err := store.OpenDeadlines(path)
		check.OK(t, err)
		defer d.Close()
		id := wire.NewLeaseID()
		check.OK(t, d.Set(id, store.Instant{SinceBoot: 7}))
		got, err := store.ReadDeadlines(path)
		check.OK(t, err)
		check.Equal(t, []int{len(got), int(got[id].SinceBoot)}, []int{len(d.All()), 7})
	})
}
