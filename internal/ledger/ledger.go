// Package ledger is a provider's second account of what it has bound in the kernel. The
// reaper reads it while the provider is dead or frozen, and the provider when its
// database is lost. It is never synced, since a reboot undoes every binding.
package ledger

import (
	"bufio"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"

	"fabricbios.io/fabricbios/pkg/wire"
)

// The file is written afresh when what is outdated in it exceeds the rest by this much.
const slack = 1 << 20

// A Ledger is the provider's end.
type Ledger struct {
	dir string

	mu         sync.Mutex
	file       *os.File
	spans      map[wire.LeaseID]span
	size, live int64
}

type span struct{ offset, size int64 }

// Open opens or creates the ledger of a directory.
func Open(dir string) (*Ledger, error) {
	if err := os.MkdirAll(filepath.Join(dir, claimDir), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(filepath.Join(dir, fileName), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	l := &Ledger{dir: dir, file: file, spans: map[wire.LeaseID]span{}}
	if err = scan(file, func(id wire.LeaseID, entry []byte) { l.note(id, len(entry)) }); err == nil {
		err = file.Truncate(l.size) // Or whole entries behind a damaged one could come back.
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return l, nil
}

// note accounts for an entry at the end of the file.
func (l *Ledger) note(id wire.LeaseID, size int) {
	l.live -= l.spans[id].size
	if size == headerSize {
		delete(l.spans, id)
	} else {
		l.spans[id] = span{l.size, int64(size)}
		l.live += int64(size)
	}
	l.size += int64(size)
}

// All returns every record.
func (l *Ledger) All() (map[wire.LeaseID][]byte, error) { return Read(l.dir) }

// Set records a lease's marshalled Record, or with nil removes it.
func (l *Ledger) Set(id wire.LeaseID, record []byte) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, ok := l.spans[id]; !ok && record == nil {
		return nil
	}
	entry := encode(id, record)
	if _, err := l.file.WriteAt(entry, l.size); err != nil {
		return err
	}
	if l.note(id, len(entry)); l.size > 2*l.live+slack {
		_ = l.compact() // The file is whole either way, and the next change tries again.
	}
	return nil
}

func (l *Ledger) compact() error {
	path := filepath.Join(l.dir, fileName)
	next, err := os.OpenFile(path+".next", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	out, spans, size := bufio.NewWriter(next), make(map[wire.LeaseID]span, len(l.spans)), int64(0)
	for id, s := range l.spans {
		if _, err = io.CopyN(out, io.NewSectionReader(l.file, s.offset, s.size), s.size); err != nil {
			break
		}
		spans[id], size = span{size, s.size}, size+s.size
	}
	if err = errors.Join(err, out.Flush()); err == nil {
		err = os.Rename(next.Name(), path)
	}
	if err != nil {
		return errors.Join(err, next.Close(), os.Remove(next.Name()))
	}
	old := l.file
	l.file, l.spans, l.size = next, spans, size
	return old.Close()
}

// Close closes the file.
func (l *Ledger) Close() error { return l.file.Close() }
