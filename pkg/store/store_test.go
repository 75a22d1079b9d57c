package store_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

func set(bucket, key, value string) store.Change {
	return store.Change{Bucket: bucket, Key: []byte(key), Value: []byte(value)}
}

func TestChangesApplyInOrderAndLast(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	db, err := store.Open(path)
	check.OK(t, err)
	db.Submit(set("b", "kept", "old"), set("b", "gone", "x"))
	check.OK(t, db.Submit(set("b", "kept", "new"))())
	db.Submit(store.Change{Bucket: "b", Key: []byte("gone")})

	_, err = store.Open(path)
	check.Says(t, err, "in use by another process")
	check.OK(t, db.Close())
	check.Says(t, db.Submit(set("b", "late", "x"))(), "not open")

	db, err = store.Open(path)
	check.OK(t, err)
	defer db.Close()
	var values []string
	check.OK(t, db.Each("b", func(value []byte) error { values = append(values, string(value)); return nil }))
	check.Equal(t, values, []string{"new"})
}

func TestAStoreThatCannotBeReadIsRefusedAndLeftAlone(t *testing.T) {
	newer, garbage := filepath.Join(t.TempDir(), "db"), filepath.Join(t.TempDir(), "db")
	db, err := store.Open(newer)
	check.OK(t, err)
	check.OK(t, db.Submit(set("meta", "version", "3"))())
	check.OK(t, db.Close())
	check.OK(t, os.WriteFile(garbage, make([]byte, 1<<16), 0o600))

	for path, want := range map[string]string{newer: `version "3"`, garbage: "invalid database"} {
		before, err := os.ReadFile(path)
		check.OK(t, err)
		_, err = store.Open(path)
		check.Says(t, err, path, want)
		after, err := os.ReadFile(path)
		check.OK(t, err)
		check.Equal(t, string(after), string(before))
	}
}

func TestDeadlines(t *testing.T) {
	path := filepath.Join(t.TempDir(), "deadlines")
	at := func(d time.Duration) store.Instant {
		return store.Instant{BootID: [16]byte{1}, Wall: time.Unix(1000, 0)}.Add(d)
	}
	d, err := store.OpenDeadlines(path)
	check.OK(t, err)
	torn, cleared, kept, reused := wire.LeaseID{1}, wire.LeaseID{2}, wire.LeaseID{3}, wire.LeaseID{4}
	for _, id := range []wire.LeaseID{torn, cleared, kept} {
		check.OK(t, d.Set(id, at(time.Hour)))
	}
	check.OK(t, d.Set(kept, at(time.Minute))) // A renewal that was overtaken.
	check.OK(t, d.Clear(cleared))
	check.OK(t, d.Set(reused, at(0)))
	check.OK(t, d.Close())

	data, err := os.ReadFile(path)
	check.OK(t, err)
	check.Equal(t, len(data), 3*64)
	data[32]++
	check.OK(t, os.WriteFile(path, append(data, "half a slot"...), 0o600))

	d, err = store.OpenDeadlines(path)
	check.OK(t, err)
	defer d.Close()
	check.Equal(t, d.All(), map[wire.LeaseID]store.Instant{kept: at(time.Hour), reused: at(0)})
}
