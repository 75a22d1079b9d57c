package ledger

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"fabricbios.io/fabricbios/pkg/store"
	"fabricbios.io/fabricbios/pkg/wire"
)

// DeadlineFile is the name of the store.Deadlines in a provider's state directory.
const DeadlineFile = "deadlines"

// A Record is the stored form of a lease, here and in the provider's database.
type Record struct {
	Lease wire.Lease `tlv:"1"`
	// Asked is the token's resource, which may be a set that Lease.Resource was picked from.
	Asked       wire.ResourceID `tlv:"2"`
	TokenExpiry time.Time       `tlv:"3"`
	// Deadline is as of the last sync. Renewals since then are in the deadline file.
	Deadline store.Instant `tlv:"4"`
	// Prepared says that Bind may have been called.
	Prepared bool         `tlv:"5"`
	Intent   []byte       `tlv:"6"`
	Binding  wire.Binding `tlv:"7"`
	// KeyedByTime is never set in a record of the database's version 1.
	KeyedByTime bool `tlv:"8"`
}

// Key is the record's key in the database. In the order of time, the grants that share
// a sync also share their pages, which halves its cost.
func (r *Record) Key() []byte {
	if !r.KeyedByTime {
		return r.Lease.ID[:]
	}
	return append(binary.BigEndian.AppendUint64(nil, uint64(r.Lease.GrantedAt.UnixNano())), r.Lease.ID[:]...)
}

// Renewed returns the lease's deadline, given what the deadline file has for it. A
// slot of another boot than the record's predates the last recovery.
func (r *Record) Renewed(slot store.Instant) store.Instant {
	if slot.BootID == r.Deadline.BootID && slot.Sub(r.Deadline) > 0 {
		return slot
	}
	return r.Deadline
}

// The file is a series of entries: a checksum of the rest, the length of the record,
// the lease ID, and the record. The last one for an ID holds, and an empty one removes it.
const (
	fileName   = "ledger"
	headerSize = 4 + 4 + len(wire.LeaseID{})
	// maxEntry is more than a Record's TLVs can add up to.
	maxEntry = 512 << 10
)

func encode(id wire.LeaseID, record []byte) []byte {
	b := binary.BigEndian.AppendUint32(make([]byte, 4, headerSize+len(record)), uint32(len(record)))
	b = append(append(b, id[:]...), record...)
	binary.BigEndian.PutUint32(b, crc32.ChecksumIEEE(b[4:]))
	return b
}

// scan passes on each entry whole, up to the first that is not: a write may be under way.
// An entry is valid only during the call.
func scan(file io.Reader, fn func(id wire.LeaseID, entry []byte)) error {
	in := bufio.NewReaderSize(file, maxEntry)
	for {
		entry, err := in.Peek(headerSize)
		if err == nil {
			entry, err = in.Peek(headerSize + int(binary.BigEndian.Uint32(entry[4:])))
		}
		if errors.Is(err, io.EOF) || errors.Is(err, bufio.ErrBufferFull) {
			return nil
		}
		if err != nil || binary.BigEndian.Uint32(entry) != crc32.ChecksumIEEE(entry[4:]) {
			return err
		}
		fn(wire.LeaseID(entry[8:]), entry)
		_, _ = in.Discard(len(entry)) // It is in the buffer.
	}
}

// Read returns the marshalled Records in the ledger of a directory. It takes no lock.
func Read(dir string) (map[wire.LeaseID][]byte, error) {
	records := map[wire.LeaseID][]byte{}
	file, err := os.Open(filepath.Join(dir, fileName))
	if errors.Is(err, fs.ErrNotExist) {
		return records, nil
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return records, scan(file, func(id wire.LeaseID, entry []byte) {
		if records[id] = bytes.Clone(entry[headerSize:]); len(entry) == headerSize {
			delete(records, id)
		}
	})
}
