package rdma

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/lease"
)

const exitPoll = 20 * time.Millisecond

var errOwned = errors.New("it lives on")

// Owners ends regions from outside the process that serves them. A NIC goes on serving
// the regions of a frozen process, and nobody else can destroy them.
type Owners struct{ Ports Ports }

// Fence kills the process that has a lease's queue pair, and with it all of its regions.
func (o Owners) Fence(ctx context.Context, l lease.Lease) lease.Isolation {
	in, err := intentOf(l)
	if err != nil {
		return lease.Isolation{}
	}
	// The handle comes before the check, so that it cannot be that of a later process with the number.
	owner, err := os.FindProcess(int(in.PID))
	if err != nil {
		return lease.Isolation{}
	}
	defer owner.Release() //nolint:errcheck // It cannot fail on Linux.
	err = pace.Poll(ctx, exitPoll, func() error {
		err := o.Ports.verifyDied(l)
		if errors.Is(err, errOwned) && usesVerbs(in.PID) {
			err = errors.Join(err, owner.Kill())
		}
		return err
	})
	return lease.Isolation{CutOff: err == nil}
}

// usesVerbs keeps a process that only has the number of a dead owner from being killed.
func usesVerbs(pid uint32) bool {
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid)) // The pattern is well formed.
	return slices.ContainsFunc(descriptors, func(fd string) bool {
		target, _ := os.Readlink(fd) // It may just have been closed.
		return strings.HasPrefix(target, "/dev/infiniband/uverbs")
	})
}
