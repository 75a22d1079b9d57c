package keeper

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/store"
)

var errDead, errInjected = errors.New("the process is dead"), errors.New("injected failure")

// A process is one run of a daemon. Once it is killed, nothing that it does has an effect.
type process struct {
	*world
	name string
	ctx  context.Context
	kill func()
	// successor gets the time for the next process. How long this one takes to unwind must not matter.
	successor chan time.Time
}

func (w *world) newProcess(name string) *process {
	ctx, cancel := context.WithCancel(context.Background())
	successor := make(chan time.Time, 1)
	return &process{w, name, ctx, sync.OnceFunc(func() {
		successor <- time.Now().Add(10*time.Millisecond + w.upTo((ttl+2*grace)>>w.dice(name+" brief").IntN(4), name+" down"))
		cancel()
	}), successor}
}

func (p *process) alive() bool { return p.ctx.Err() == nil }

// pause takes a moment, or up to three times the step timeout, and reports whether the process still lives.
func (p *process) pause(slow fault, label string) bool {
	limit := time.Millisecond
	if p.alive() && p.strikes(slow, p.name+" "+label) {
		limit = 3 * stepTimeout
	}
	return pace.Sleep(p.ctx, p.upTo(limit, p.name+label))
}

// write makes one change to a disk or the kernel. The process may crash just before or
// just after, and an error does not say whether the change was made.
func (p *process) write(slow, failure fault, label string, change func()) error {
	if !p.pause(slow, label) {
		return errDead
	}
	label = p.name + " " + label
	crashes, fails := p.strikes(crash, label), p.strikes(failure, label)
	if !crashes && !fails || p.dice("made "+label).IntN(2) == 0 {
		p.with(change)
	}
	switch {
	case crashes:
		p.kill()
		return errDead
	case fails:
		return errInjected
	}
	return nil
}

// buckets are what is on a disk.
type buckets map[string]map[string][]byte

// A database commits in groups and in order, as store.DB does.
type database struct {
	*process
	data    buckets
	next    *commit
	writing bool
}

type commit struct {
	changes []store.Change
	done    chan struct{}
	err     error
}

func (db *database) Submit(changes ...store.Change) func() error {
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.next == nil {
		db.next = &commit{done: make(chan struct{})}
	}
	c := db.next
	if c.changes = append(c.changes, changes...); !db.writing {
		db.writing = true
		db.work.Go(db.flush)
	}
	return func() error { <-c.done; return c.err }
}

func (db *database) flush() {
	for {
		time.Sleep(db.upTo(time.Microsecond, db.name+"gather"))
		var c *commit
		if db.with(func() { c, db.next, db.writing = db.next, nil, db.next != nil }); c == nil {
			return
		}
		c.err = db.write(slowDisk, failedWrite, "commit", func() {
			for _, change := range c.changes {
				if db.data[change.Bucket] == nil {
					db.data[change.Bucket] = map[string][]byte{}
				}
				if db.data[change.Bucket][string(change.Key)] = change.Value; change.Value == nil {
					delete(db.data[change.Bucket], string(change.Key))
				}
			}
		})
		close(c.done)
	}
}

func (db *database) Each(bucket string, fn func([]byte) error) (err error) {
	var records map[string][]byte
	db.with(func() { records = maps.Clone(db.data[bucket]) })
	for _, key := range slices.Sorted(maps.Keys(records)) {
		err = errors.Join(err, fn(records[key]))
	}
	return err
}
