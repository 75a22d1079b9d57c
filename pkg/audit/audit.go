// Package audit keeps a provider's record of who had what, as one JSON object a line.
package audit

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

// An Event is what happened.
type Event string

// The events. Free, Revoke, Expire and Abort start a teardown, and Teardown or Fence ends it.
const (
	Bind      Event = "bind"
	Join      Event = "join"
	Renew     Event = "renew"
	Free      Event = "free"
	Revoke    Event = "revoke"
	Expire    Event = "expire"
	Abort     Event = "abort"
	Teardown  Event = "teardown"
	Fence     Event = "fence"
	Remediate Event = "remediate"
	Restrict  Event = "restrict"
	Lift      Event = "lift"
)

// A Record is one line of the log. It has no field that could hold a secret.
type Record struct {
	Time     time.Time `json:"time"`
	Event    Event     `json:"event"`
	Provider string    `json:"provider"`
	Holder   string    `json:"holder"`
	// Actor is who revoked, remediated or restricted.
	Actor    string          `json:"actor,omitempty"`
	Lease    wire.LeaseID    `json:"lease,omitzero"`
	Resource wire.ResourceID `json:"resource,omitempty"`
	Pods     []wire.Pod      `json:"pods,omitempty"`
	// Leases lists a batch of renewals.
	Leases []wire.LeaseID `json:"leases,omitempty"`
	Detail string         `json:"detail,omitempty"`
}

// A Log appends records to a file.
type Log struct {
	path, provider string

	mu       sync.Mutex
	file     *os.File
	torn     bool // the file ends inside a line
	rotation Rotation
}

func create(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
}

// Open opens or creates the log of the named provider.
func Open(path, provider string) (*Log, error) {
	file, err := create(path)
	if err != nil {
		return nil, err
	}
	last := []byte{'\n'}
	size, err := file.Seek(0, io.SeekEnd)
	if size > 0 {
		_, err = file.ReadAt(last, size-1)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Log{path: path, provider: provider, file: file, torn: last[0] != '\n'}, nil
}

// Write appends a record. It reaches the disk with the kernel's next writeback.
func (l *Log) Write(r Record) error {
	r.Provider, r.Time = l.provider, r.Time.UTC()
	line, err := json.Marshal(r)
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.torn {
		line = append([]byte{'\n'}, line...)
	}
	n, err := l.file.Write(append(line, '\n'))
	if n > 0 {
		l.torn = err != nil
	}
	if err != nil {
		return err
	}
	if err := l.rotateIfFull(); err != nil {
		return fmt.Errorf("rotate the audit log: %w", err)
	}
	return nil
}

// Close syncs and closes the log.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return errors.Join(l.file.Sync(), l.file.Close())
}
