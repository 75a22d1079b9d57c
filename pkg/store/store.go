// Package store keeps a daemon's durable state: a versioned bbolt database, and
// the unsynced file that renewals go to.
package store

import (
	"errors"
	"fmt"
	"path/filepath"
	"sync"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// Version 2 has all that 1 had. A build that reads only 1 would store a second record for its leases.
	version, oldVersion = "2", "1"

	metaBucket = "meta"
	versionKey = "version"
	// fill suits keys that mostly ascend, and leaves room for records to grow.
	fill = 0.8
)

// A Change sets a key, or deletes it if Value is nil.
type Change struct {
	Bucket string
	Key    []byte
	Value  []byte
}

// A DB applies changes in the order of their submission. Changes that arrive
// during one sync share the next.
type DB struct {
	bolt    *bolt.DB
	wake    pace.Wakeup
	stopped chan struct{}

	mu     sync.Mutex
	next   *batch
	closed bool
}

type batch struct {
	changes []Change
	done    chan struct{}
	err     error
}

// Open opens or creates a database, and locks it against other processes. It needs no
// free space for one that exists.
func Open(path string) (*DB, error) {
	b, err := openWhole(path)
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, fmt.Errorf("%s is in use by another process", path)
	}
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	old, err := checkVersion(b)
	if err := errors.Join(err, atomicfile.SyncDir(filepath.Dir(path))); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", path, err), b.Close())
	}
	db := &DB{bolt: b, wake: pace.NewWakeup(), stopped: make(chan struct{})}
	go db.write(old)
	return db, nil
}

var setVersion = Change{metaBucket, []byte(versionKey), []byte(version)}

func checkVersion(db *bolt.DB) (old bool, _ error) {
	var found string
	err := db.View(func(tx *bolt.Tx) error {
		if meta := tx.Bucket([]byte(metaBucket)); meta != nil {
			found = string(meta.Get([]byte(versionKey)))
		}
		return nil
	})
	switch {
	case err != nil || found == version || found == oldVersion:
		return found == oldVersion, err
	case found != "":
		return false, fmt.Errorf("its format is version %q and this build reads %q; run the release that wrote it", found, version)
	}
	first := batch{changes: []Change{setVersion}}
	return false, db.Update(first.apply)
}

// Submit queues changes to be applied together, without blocking, so a caller can
// order them under its own lock. The function it returns waits for the sync.
func (db *DB) Submit(changes ...Change) (wait func() error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.closed {
		return func() error { return bolterrors.ErrDatabaseNotOpen }
	}
	if db.next == nil {
		db.next = &batch{done: make(chan struct{})}
	}
	b := db.next
	b.changes = append(b.changes, changes...)
	db.wake.Ring()
	return func() error {
		<-b.done
		return b.err
	}
}

// write raises the version of an old database along with its first change.
func (db *DB) write(old bool) {
	defer close(db.stopped)
	for range db.wake {
		db.mu.Lock()
		b := db.next
		db.next = nil
		db.mu.Unlock()
		if b == nil {
			continue
		}
		if old {
			b.changes = append([]Change{setVersion}, b.changes...)
		}
		b.err = db.bolt.Update(b.apply)
		old = old && b.err != nil
		close(b.done)
	}
}

func (b *batch) apply(tx *bolt.Tx) error {
	for _, c := range b.changes {
		bucket, err := tx.CreateBucketIfNotExists([]byte(c.Bucket))
		switch {
		case err != nil:
		case c.Value == nil:
			err = bucket.Delete(c.Key)
		default:
			bucket.FillPercent = fill
			err = bucket.Put(c.Key, c.Value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Each calls fn with every value in a bucket. A value is valid only during the call.
func (db *DB) Each(bucket string, fn func(value []byte) error) error {
	return db.bolt.View(func(tx *bolt.Tx) error {
		b := tx.Bucket([]byte(bucket))
		if b == nil {
			return nil
		}
		return b.ForEach(func(key, value []byte) error {
			if err := fn(value); errors.Is(err, wire.Malformed) {
				return fmt.Errorf("%s: %w: %s record %x: %w", db.bolt.Path(), ErrDamaged, bucket, key, err)
			} else if err != nil {
				return fmt.Errorf("%s: %s record %x: %w", db.bolt.Path(), bucket, key, err)
			}
			return nil
		})
	})
}

// Close applies what was submitted and closes the database.
func (db *DB) Close() error {
	db.mu.Lock()
	if !db.closed {
		db.closed = true
		close(db.wake)
	}
	db.mu.Unlock()
	<-db.stopped
	return db.bolt.Close()
}
