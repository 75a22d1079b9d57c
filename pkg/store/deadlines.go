package store

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

// An Instant is one moment on both of a machine's clocks.
type Instant struct {
	// BootID names the boot in which SinceBoot has meaning.
	BootID    [16]byte      `tlv:"1"`
	SinceBoot time.Duration `tlv:"2"`
	Wall      time.Time     `tlv:"3"`
}

// Add returns the instant d later.
func (i Instant) Add(d time.Duration) Instant {
	return Instant{BootID: i.BootID, SinceBoot: i.SinceBoot + d, Wall: i.Wall.Add(d)}
}

// Sub returns i minus other: by the boot-time clock, which cannot be set, if both
// are of one boot, and otherwise by wall time.
func (i Instant) Sub(other Instant) time.Duration {
	if i.BootID == other.BootID {
		return i.SinceBoot - other.SinceBoot
	}
	return i.Wall.Sub(other.Wall)
}

// A slot is the stored form of one deadline. Slots never straddle a sector, and
// the checksum lets another process read them without a lock.
type slot struct {
	Lease     wire.LeaseID
	BootID    [16]byte
	SinceBoot int64
	Wall      int64
	_         [12]byte
	Checksum  uint32
}

const (
	slotSize = 64
	summed   = slotSize - 4
)

// Deadlines is the file of renewed deadlines. It is never synced: a crash of the
// process loses nothing, and a loss of power can only bring an earlier deadline back.
type Deadlines struct {
	mu    sync.Mutex
	file  *os.File
	size  int64
	used  map[wire.LeaseID]placed
	spare []int64
}

type placed struct {
	offset   int64
	deadline Instant
}

// OpenDeadlines opens or creates the file. A damaged slot counts as empty.
func OpenDeadlines(path string) (*Deadlines, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	d := &Deadlines{file: file, used: map[wire.LeaseID]placed{}}
	for raw := range slices.Chunk(data, slotSize) {
		var s slot
		if _, err := binary.Decode(raw, binary.BigEndian, &s); err == nil && s.Checksum == crc32.ChecksumIEEE(raw[:summed]) {
			d.used[s.Lease] = placed{d.size, Instant{s.BootID, time.Duration(s.SinceBoot), time.Unix(0, s.Wall).UTC()}}
		} else {
			d.spare = append(d.spare, d.size)
		}
		d.size += slotSize
	}
	return d, nil
}

// All returns every deadline in the file.
func (d *Deadlines) All() map[wire.LeaseID]Instant {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := make(map[wire.LeaseID]Instant, len(d.used))
	for id, p := range d.used {
		all[id] = p.deadline
	}
	return all
}

// Set records a deadline, unless a later one of the same boot is there already.
func (d *Deadlines) Set(id wire.LeaseID, deadline Instant) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, ok := d.used[id]
	if !ok {
		p.offset = d.allocate()
	} else if p.deadline.BootID == deadline.BootID && p.deadline.SinceBoot > deadline.SinceBoot {
		deadline = p.deadline
	}
	d.used[id] = placed{p.offset, deadline}
	raw, err := binary.Append(nil, binary.BigEndian, slot{
		Lease: id, BootID: deadline.BootID, SinceBoot: int64(deadline.SinceBoot), Wall: deadline.Wall.UnixNano(),
	})
	if err != nil {
		return err
	}
	binary.BigEndian.PutUint32(raw[summed:], crc32.ChecksumIEEE(raw[:summed]))
	_, err = d.file.WriteAt(raw, p.offset)
	return err
}

func (d *Deadlines) allocate() (offset int64) {
	if n := len(d.spare); n > 0 {
		offset, d.spare = d.spare[n-1], d.spare[:n-1]
		return offset
	}
	d.size += slotSize
	return d.size - slotSize
}

// Clear frees a lease's slot.
func (d *Deadlines) Clear(id wire.LeaseID) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, ok := d.used[id]
	if !ok {
		return nil
	}
	if _, err := d.file.WriteAt(make([]byte, slotSize), p.offset); err != nil {
		return err
	}
	delete(d.used, id)
	d.spare = append(d.spare, p.offset)
	return nil
}

// Close closes the file.
func (d *Deadlines) Close() error { return d.file.Close() }
