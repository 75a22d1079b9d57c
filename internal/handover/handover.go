// Package handover is what the CNI binary and the agent share on disk, so that either
// can finish what the other could not: a lock for each attachment, and notes of its DEL.
package handover

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/agentapi"
)

const lockPoll = 10 * time.Millisecond

func digest(a agentapi.Attachment) [sha256.Size]byte {
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q", a.Network, a.ContainerID, a.Interface))
}

// Name stands for an attachment where its own text could not, as in a path.
func Name(a agentapi.Attachment) string {
	sum := digest(a)
	return hex.EncodeToString(sum[:16])
}

// A Dir is made by the agent. While it is missing, no agent has run since the boot,
// so there is no lease and nobody to share with.
type Dir string

// Beside returns the directory that goes with an agent's socket.
func Beside(socket string) Dir { return Dir(socket + ".d") }

// Lock waits for an attachment's lock, which then lasts as long as the process and its
// children do. An IPAM plugin whose caller was killed so keeps the DEL that follows waiting.
func (d Dir) Lock(ctx context.Context, a agentapi.Attachment) error {
	for {
		if _, err := d.lock(a, 0); !errors.Is(err, unix.EAGAIN) || !pace.Sleep(ctx, lockPoll) {
			return ignoreMissing(err)
		}
	}
}

// TryLock takes an attachment's lock if it is free.
func (d Dir) TryLock(a agentapi.Attachment) (unlock func(), ok bool) {
	fd, err := d.lock(a, unix.O_CLOEXEC)
	return func() { unix.Close(fd) }, err == nil
}

// Each attachment has one byte of an empty file, so there is nothing to remove afterwards.
func (d Dir) lock(a agentapi.Attachment, flags int) (fd int, err error) {
	path, sum := filepath.Join(string(d), "lock"), digest(a)
	if fd, err = unix.Open(path, unix.O_RDWR|unix.O_CREAT|flags, 0o600); err != nil {
		return -1, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	region := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(binary.BigEndian.Uint64(sum[:]) >> 2), Len: 1}
	if err := unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLK, &region); err != nil {
		return -1, errors.Join(fmt.Errorf("an earlier call for %s is still running: %w", a.Interface, err), unix.Close(fd))
	}
	return fd, nil
}

// A Note says that DEL was called.
type Note struct {
	Attachment agentapi.Attachment `json:"attachment"`
	// Done says that IPAM has taken the addresses back.
	Done bool `json:"done"`
}

func (d Dir) path(a agentapi.Attachment) string { return filepath.Join(string(d), Name(a)+".json") }

// Leave writes a note.
func (d Dir) Leave(n Note) error {
	data, err := json.Marshal(n)
	if err != nil {
		return err
	}
	return ignoreMissing(atomicfile.Write(d.path(n.Attachment), data, 0o600))
}

// Note returns an attachment's note, if it has one.
func (d Dir) Note(a agentapi.Attachment) (Note, bool) { return readNote(d.path(a)) }

func readNote(path string) (n Note, ok bool) {
	data, err := os.ReadFile(path)
	ok = err == nil && json.Unmarshal(data, &n) == nil
	return n, ok
}

// Noted returns the attachments that have notes.
func (d Dir) Noted() (all []agentapi.Attachment, _ error) {
	entries, err := os.ReadDir(string(d))
	for _, entry := range entries {
		if n, ok := readNote(filepath.Join(string(d), entry.Name())); ok {
			all = append(all, n.Attachment)
		}
	}
	return all, err
}

// Discard removes an attachment's note, and any that a killed process left half written.
func (d Dir) Discard(a agentapi.Attachment) error {
	halves, err := fs.Glob(os.DirFS(string(d)), "."+Name(a)+".json-*")
	for _, name := range append(halves, Name(a)+".json") {
		err = errors.Join(err, ignoreMissing(os.Remove(filepath.Join(string(d), name))))
	}
	return err
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
