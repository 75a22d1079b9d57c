package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/host"
)

const exitPoll = 5 * time.Millisecond

// Evict kills each container that was given the devices or has one open, and waits
// for its end. A thread leaves its cgroup only after its files are released.
//
// It looks again after each kill, as a descriptor may have been passed on meanwhile.
func (a Access) Evict(ctx context.Context) error {
	for {
		killed, leaving, err := a.killUsers()
		if err != nil {
			return err
		}
		if err := pace.Poll(ctx, exitPoll, func() error { return a.outlived(leaving) }); err != nil || !killed {
			return err
		}
	}
}

// killUsers returns the threads that must be waited for. Those include any that are
// exiting already: they no longer show what they hold, and may be stuck releasing it.
func (a Access) killUsers() (killed bool, leaving []int, _ error) {
	containers, err := a.containers()
	for _, dir := range containers {
		threads, failed := members(dir, "cgroup.threads")
		uses, exiting, unread := a.inspect(threads)
		if err = errors.Join(err, failed, unread); !uses {
			leaving = append(leaving, exiting...)
			continue
		}
		if failed := host.WriteAttr("1", dir, "cgroup.kill"); !host.IsGone(failed) {
			err = errors.Join(err, failed)
		}
		killed, leaving = true, append(leaving, threads...)
	}
	return killed, leaving, err
}

// containers returns the pod's children, or the pod itself if it has processes of its own.
func (a Access) containers() (dirs []string, _ error) {
	own, err := host.ReadAttr(a.Pod.Cgroup, "cgroup.threads")
	if own != "" {
		return []string{a.Pod.Cgroup}, nil
	}
	entries, unlisted := os.ReadDir(a.Pod.Cgroup)
	if err = errors.Join(err, unlisted); host.IsGone(err) {
		return nil, nil // The kernel removes only an empty cgroup.
	}
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(a.Pod.Cgroup, entry.Name()))
		}
	}
	return dirs, err
}

func (a Access) outlived(threads []int) error {
	left, err := members(a.Pod.Cgroup, "cgroup.threads")
	if i := slices.IndexFunc(left, func(tid int) bool { return slices.Contains(threads, tid) }); i >= 0 {
		return fmt.Errorf("process %d of the pod does not end", left[i])
	}
	return err
}

// members reads a list of IDs from a cgroup and from all below it.
func members(root, file string) (ids []int, _ error) {
	err := walk(root, func(dir string) error {
		text, err := host.ReadAttr(dir, file)
		if errors.Is(err, errors.ErrUnsupported) { // A threaded cgroup's processes are listed by its parent.
			return nil
		}
		for field := range strings.FieldsSeq(text) {
			id, _ := strconv.Atoi(field)
			if ids = append(ids, id); id == 0 {
				return fmt.Errorf("%s has processes that cannot be seen from here; run in the host's PID namespace", dir)
			}
		}
		return err
	})
	return ids, err
}

// walk visits each cgroup of a tree, and passes over those that vanish.
func walk(root string, visit func(dir string) error) error {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			err = visit(path)
		}
		if host.IsGone(err) {
			return nil
		}
		return err
	})
}
