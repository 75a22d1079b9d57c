package ledger

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io/fs"
	"iter"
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
)

func encode(id wire.LeaseID, record []byte) []byte {
	b := binary.BigEndian.AppendUint32(make([]byte, 4, headerSize+len(record)), uint32(len(record)))
	b = append(append(b, id[:]...), record...)
	binary.BigEndian.PutUint32(b, crc32.ChecksumIEEE(b[4:]))
	return b
}

// entries yields each entry whole, up to the first that is not: a write may be under way.
func entries(data []byte) iter.Seq2[wire.LeaseID, []byte] {
	return func(yield func(wire.LeaseID, []byte) bool) {
		for len(data) >= headerSize {
			size := headerSize + int(binary.BigEndian.Uint32(data[4:]))
			if size > len(data) || binary.BigEndian.Uint32(data) != crc32.ChecksumIEEE(data[4:size]) {
				return
			}
			if !yield(wire.LeaseID(data[8:]), data[:size]) {
				return
			}
			data = data[size:]
		}
	}
}

// Read returns the marshalled Records in the ledger of a directory. It takes no lock.
func Read(dir string) (map[wire.LeaseID][]byte, error) {
	data, err := os.ReadFile(filepath.Join(dir, fileName))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	records := map[wire.LeaseID][]byte{}
	for id, entry := range entries(data) {
		if records[id] = entry[headerSize:]; len(entry) == headerSize {
			delete(records, id)
		}
	}
	return records, nil
}
