package cgroup

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/host"
)

// freezeTime is how long a system call that is under way may put the freeze off.
const freezeTime = 2 * time.Second

// plainMajors are those of /dev/null and its like, and of terminals. They pin nothing.
var plainMajors = []uint32{1, 4, 5, 136}

// Unpinned calls unmap at a moment when the devices' users have no page pinned, as for
// DMA. Linux does not say who has pinned a page, so users that could have are evicted
// first. The pod is frozen meanwhile. Calls for one pod must take turns.
func (a Access) Unpinned(ctx context.Context, unmap func() error) (err error) {
	defer func() { err = errors.Join(err, a.Thaw()) }()
	pins, unknown := true, a.freeze(ctx)
	if unknown == nil {
		pins, unknown = a.usersMayPin()
	}
	if pins || unknown != nil {
		if err := a.Evict(ctx); err != nil {
			return errors.Join(fmt.Errorf("its memory may be pinned: %w", err), unknown)
		}
	}
	return unmap()
}

func (a Access) freeze(ctx context.Context) error {
	if err := host.WriteAttr("1", a.Pod.Cgroup, "cgroup.freeze"); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, freezeTime)
	defer cancel()
	return pace.Poll(ctx, exitPoll, func() error {
		events, err := host.ReadAttr(a.Pod.Cgroup, "cgroup.events")
		if err == nil && !strings.Contains(events, "frozen 1") {
			return errors.New("the pod does not freeze")
		}
		return err
	})
}

// Thaw lets the pod run, as after a crash in Unpinned.
func (a Access) Thaw() error {
	if err := host.WriteAttr("0", a.Pod.Cgroup, "cgroup.freeze"); !host.IsGone(err) {
		return err
	}
	return nil
}

func (a Access) usersMayPin() (bool, error) {
	containers, err := a.containers()
	for _, dir := range containers {
		threads, failed := members(dir, "cgroup.threads")
		uses, _, unread := a.inspect(threads)
		if err = errors.Join(err, failed, unread); !uses {
			continue
		}
		for _, tid := range threads {
			if pins, failed := a.mayPin(filepath.Join("/proc", strconv.Itoa(tid))); pins || failed != nil {
				return pins, failed
			}
		}
	}
	return false, err
}

// mayPin also looks for other drivers' devices. Not all drivers count their pins in
// VmPin, and a child that inherits a device inherits the pins but not the count.
func (a Access) mayPin(proc string) (bool, error) {
	status, err := host.ReadAttr(proc, "status")
	for line := range strings.Lines(status) {
		if amount, ok := strings.CutPrefix(line, "VmPin:"); ok && strings.TrimSpace(amount) != "0 kB" {
			return true, nil
		}
	}
	if err != nil {
		return false, err
	}
	return hasOpen(proc, func(open Device) bool {
		return !slices.Contains(plainMajors, open.Major) && !slices.ContainsFunc(a.Devices, func(d Device) bool { return d.Major == open.Major })
	})
}
