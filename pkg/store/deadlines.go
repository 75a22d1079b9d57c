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

// A slot is the stored form of one deadline: the lease ID, the boot ID, the two times,
// zeros, and a checksum. Slots never straddle a sector, and the checksum lets another
// process read them without a lock.
type slot [slotSize]byte

const (
	slotSize = 64
	summed   = slotSize - 4
	// One write covers slots that are up to this far apart, which is cheaper than two.
	maxGap = 4096
)

func (s *slot) lease() wire.LeaseID { return wire.LeaseID(s[:]) }
func (s *slot) sound() bool {
	return binary.BigEndian.Uint32(s[summed:]) == crc32.ChecksumIEEE(s[:summed])
}

func (s *slot) deadline() Instant {
	return Instant{[16]byte(s[16:]), time.Duration(binary.BigEndian.Uint64(s[32:])), time.Unix(0, int64(binary.BigEndian.Uint64(s[40:]))).UTC()}
}

func (s *slot) set(id wire.LeaseID, deadline Instant) {
	clear(s[:])
	copy(s[:], id[:])
	copy(s[16:], deadline.BootID[:])
	binary.BigEndian.PutUint64(s[32:], uint64(deadline.SinceBoot))
	binary.BigEndian.PutUint64(s[40:], uint64(deadline.Wall.UnixNano()))
	binary.BigEndian.PutUint32(s[summed:], crc32.ChecksumIEEE(s[:summed]))
}

// Deadlines is the file of renewed deadlines. It is never synced: a crash of the
// process loses nothing, and a loss of power can only bring an earlier deadline back.
type Deadlines struct {
	mu   sync.Mutex
	file *os.File
	// image is what the file has, or would if no write had failed.
	image []byte
	used  map[wire.LeaseID]int // offsets
	spare []int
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
	d := parseDeadlines(data)
	d.file = file
	return d, nil
}

// ReadDeadlines returns every deadline in a file that another process may be writing.
func ReadDeadlines(path string) (map[wire.LeaseID]Instant, error) {
	data, err := os.ReadFile(path)
	return parseDeadlines(data).All(), err
}

func parseDeadlines(data []byte) *Deadlines {
	d := &Deadlines{image: data[:len(data)/slotSize*slotSize], used: map[wire.LeaseID]int{}}
	for offset := 0; offset < len(d.image); offset += slotSize {
		if s := d.at(offset); s.sound() {
			d.used[s.lease()] = offset
		} else {
			d.spare = append(d.spare, offset)
		}
	}
	return d
}

func (d *Deadlines) at(offset int) *slot { return (*slot)(d.image[offset:]) }

// All returns every deadline in the file.
func (d *Deadlines) All() map[wire.LeaseID]Instant {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := make(map[wire.LeaseID]Instant, len(d.used))
	for id, offset := range d.used {
		all[id] = d.at(offset).deadline()
	}
	return all
}

// Set records a deadline, unless a later one of the same boot is there already.
func (d *Deadlines) Set(id wire.LeaseID, deadline Instant) error {
	return d.SetEach([]wire.LeaseID{id}, []Instant{deadline})[0]
}

// SetEach is Set for many leases, in few writes. It returns their errors in order.
func (d *Deadlines) SetEach(ids []wire.LeaseID, deadlines []Instant) []error {
	d.mu.Lock()
	defer d.mu.Unlock()
	type change struct{ offset, index int }
	changes, errs := make([]change, len(ids)), make([]error, len(ids))
	for i, id := range ids {
		offset, ok := d.used[id]
		if !ok {
			offset = d.allocate()
			d.used[id] = offset
		}
		if old := d.at(offset).deadline(); !ok || old.BootID != deadlines[i].BootID || old.SinceBoot < deadlines[i].SinceBoot {
			d.at(offset).set(id, deadlines[i])
		}
		changes[i] = change{offset, i}
	}
	slices.SortFunc(changes, func(a, b change) int { return a.offset - b.offset })
	for len(changes) > 0 {
		n := 1
		for n < len(changes) && changes[n].offset-changes[n-1].offset <= maxGap {
			n++
		}
		// A full disk takes the part that the file has room for.
		start := changes[0].offset
		written, err := d.file.WriteAt(d.image[start:changes[n-1].offset+slotSize], int64(start))
		for _, c := range changes[:n] {
			if c.offset+slotSize > start+written {
				errs[c.index] = err
			}
		}
		changes = changes[n:]
	}
	return errs
}

func (d *Deadlines) allocate() (offset int) {
	if n := len(d.spare); n > 0 {
		offset, d.spare = d.spare[n-1], d.spare[:n-1]
		return offset
	}
	d.image = append(d.image, make([]byte, slotSize)...)
	return len(d.image) - slotSize
}

// Clear frees a lease's slot.
func (d *Deadlines) Clear(id wire.LeaseID) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	offset, ok := d.used[id]
	if !ok {
		return nil
	}
	if _, err := d.file.WriteAt(make([]byte, slotSize), int64(offset)); err != nil {
		return err
	}
	clear(d.at(offset)[:])
	delete(d.used, id)
	d.spare = append(d.spare, offset)
	return nil
}

// Close closes the file.
func (d *Deadlines) Close() error { return d.file.Close() }
