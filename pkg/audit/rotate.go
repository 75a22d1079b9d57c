package audit

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A Rotation bounds a log. The zero value never rotates.
type Rotation struct {
	// FileSize is the size at which the file becomes PATH.N, with N one more than the last.
	FileSize int64
	// Files is how many of those are kept.
	Files int
}

// SetRotation takes effect at the next Write.
func (l *Log) SetRotation(r Rotation) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.rotation = r
}

// Numbers rise, so a rotation is one rename, and a crash cannot leave half of one.
func (l *Log) numbered(n int) string { return fmt.Sprintf("%s.%06d", l.path, n) }

// rotated returns the numbers of the earlier files, oldest first. Those of logrotate,
// which are not padded, are not ours to delete.
func (l *Log) rotated() (numbers []int, _ error) {
	entries, err := os.ReadDir(filepath.Dir(l.path))
	for _, entry := range entries {
		n, notNumber := strconv.Atoi(strings.TrimPrefix(entry.Name(), filepath.Base(l.path)+"."))
		if notNumber == nil && entry.Name() == filepath.Base(l.numbered(n)) {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, err
}

func after(numbers []int) int { return slices.Max(append([]int{0}, numbers...)) + 1 }

// rotateIfFull follows a whole line. After a failure, the next call goes on from where it stopped.
// The caller holds mu.
func (l *Log) rotateIfFull() error {
	size, err := l.file.Seek(0, io.SeekEnd)
	if err != nil || l.rotation.FileSize == 0 || size < l.rotation.FileSize {
		return err
	}
	numbers, err := l.rotated()
	if err != nil {
		return err
	}
	if err := os.Rename(l.path, l.numbered(after(numbers))); err == nil {
		numbers = append(numbers, after(numbers))
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	fresh, err := create(l.path)
	if err != nil {
		return err
	}
	err, l.file = l.file.Close(), fresh
	for _, n := range numbers[:max(0, len(numbers)-l.rotation.Files)] {
		err = errors.Join(err, os.Remove(l.numbered(n)))
	}
	return err
}

// Reader returns the records written so far, oldest first. It fails if a rotation
// deletes a file before it has been read.
func (l *Log) Reader() (io.Reader, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	numbers, err := l.rotated()
	info, unseen := l.file.Stat()
	if err = errors.Join(err, unseen); err != nil {
		return nil, err
	}
	var parts []io.Reader
	for _, n := range numbers {
		parts = append(parts, io.NewSectionReader(part{l, n, nil}, 0, 1<<62))
	}
	return io.MultiReader(append(parts, io.NewSectionReader(part{l, after(numbers), l.file}, 0, info.Size()))...), nil
}

// A part is a file of the log, by the number that it has or will have. It holds
// nothing open of its own, so a reader may be abandoned.
type part struct {
	log    *Log
	number int
	file   *os.File
}

func (p part) ReadAt(b []byte, offset int64) (int, error) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	if p.file == p.log.file {
		return p.file.ReadAt(b, offset)
	}
	f, err := os.Open(p.log.numbered(p.number))
	if err != nil {
		return 0, err
	}
	defer f.Close()
	return f.ReadAt(b, offset)
}
