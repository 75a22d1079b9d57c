package store

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// ErrDamaged marks a database that was cut short or overwritten.
var ErrDamaged = errors.New("the database is damaged")

// openWhole reads all of a database once. bbolt trusts its file: a page that is
// missing is a fault, and one that is wrong is a panic.
func openWhole(path string) (db *bolt.DB, err error) {
	// A new file has four pages.
	if info, err := os.Stat(path); err == nil && info.Size() > 0 && info.Size() < 4*int64(os.Getpagesize()) {
		return nil, fmt.Errorf("%w: it has only %d bytes", ErrDamaged, info.Size())
	}
	var file *os.File
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			db, err = nil, errors.Join(fmt.Errorf("%w: %v", ErrDamaged, cause), unlock(file))
		}
	}()
	db, err = bolt.Open(path, 0o600, &bolt.Options{
		Timeout: 2 * time.Second, FreelistType: bolt.FreelistMapType,
		OpenFile: func(name string, flag int, mode fs.FileMode) (_ *os.File, err error) {
			file, err = os.OpenFile(name, flag, mode)
			return file, err
		},
	})
	if errors.Is(err, bolterrors.ErrInvalid) || errors.Is(err, bolterrors.ErrChecksum) {
		return nil, fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	if err != nil {
		return nil, err
	}
	if err := db.View(readAll); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return db, nil
}

// unlock gives up a file that bbolt still has mapped, which would keep its lock.
func unlock(file *os.File) error {
	return errors.Join(syscall.Flock(int(file.Fd()), syscall.LOCK_UN), file.Close())
}

func readAll(tx *bolt.Tx) error {
	info, err := os.Stat(tx.DB().Path())
	if err != nil {
		return err
	}
	if info.Size() < tx.Size() {
		return fmt.Errorf("%w: it has %d of its %d bytes", ErrDamaged, info.Size(), tx.Size())
	}
	touch := crc32.NewIEEE()
	return tx.ForEach(func(name []byte, b *bolt.Bucket) error {
		if b == nil {
			return fmt.Errorf("%w: %q is no bucket", ErrDamaged, name)
		}
		return b.ForEach(func(key, value []byte) error {
			touch.Write(key)
			touch.Write(value)
			return nil
		})
	})
}

// SetAside renames a damaged database, so that the next Open makes a new one, and says so.
func SetAside(path string, cause error, log *slog.Logger) error {
	aside := path + ".damaged-" + time.Now().UTC().Format("20060102T150405.000Z")
	if err := os.Rename(path, aside); err != nil {
		return errors.Join(cause, err)
	}
	log.Error("set a damaged database aside; its leases are lost", "to", aside, "err", cause)
	return nil
}
