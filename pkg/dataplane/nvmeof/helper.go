package nvmeof

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
)

// Every configfs step runs in a helper process. Disabling a namespace waits for
// its disk without limit, uninterruptibly and with nvmet's lock held, and a process
// that is blocked there, or behind it, cannot exit or be replaced.

// A helper takes one job at a time.
type helper struct {
	cmd        *exec.Cmd
	jobs       io.WriteCloser
	results    *json.Decoder
	complaints bytes.Buffer
	ended      chan struct{}
}

func startHelper(command []string) (*helper, error) {
	h := &helper{cmd: exec.Command(command[0], command[1:]...), ended: make(chan struct{})} //nolint:noctx // Each job has its own.
	h.cmd.Stderr, h.cmd.SysProcAttr = &h.complaints, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	in, inErr := h.cmd.StdinPipe()
	out, outErr := h.cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	h.jobs, h.results = in, json.NewDecoder(out)
	started := make(chan error)
	go func() {
		// A helper must not go on exporting after the daemon's death, when its successor
		// may be tearing down. The signal is tied to this thread, so hold on to it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := h.cmd.Start()
		if started <- err; err == nil {
			<-h.ended
		}
	}()
	return h, <-started
}

// do returns an error only once the helper is gone, so nothing of a job happens after it.
func (h *helper) do(ctx context.Context, j job) (results []string, _ error) {
	stop := context.AfterFunc(ctx, h.kill)
	err := json.NewEncoder(h.jobs).Encode(j)
	if err == nil {
		err = h.results.Decode(&results)
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		err = cmp.Or(h.end(), err)
		return nil, fmt.Errorf("%w: %s", cmp.Or(context.Cause(ctx), err), bytes.TrimSpace(h.complaints.Bytes()))
	}
	return results, nil
}

func (h *helper) kill() { _ = h.cmd.Process.Kill() } // It may have ended already.

func (h *helper) end() error {
	defer close(h.ended)
	h.jobs.Close()
	return h.cmd.Wait()
}

// helpers keeps one that has finished for the next job, which then need not wait for a process to start.
type helpers struct {
	command []string

	mu      sync.Mutex
	keeping bool
	spare   *helper
}

// keep allows a spare until stop is called. Otherwise each job has a process of its own.
func (hs *helpers) keep() (stop func()) {
	set := func(keeping bool) {
		hs.mu.Lock()
		defer hs.mu.Unlock()
		hs.keeping = keeping
	}
	set(true)
	return func() {
		set(false)
		if h := hs.takeSpare(); h != nil {
			_ = h.end() // Its jobs are done.
		}
	}
}

func (hs *helpers) takeSpare() (h *helper) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	h, hs.spare = hs.spare, nil
	return h
}

func (hs *helpers) offer(h *helper) (kept bool) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if kept = hs.keeping && hs.spare == nil; kept {
		hs.spare = h
	}
	return kept
}

func (hs *helpers) do(ctx context.Context, j job) ([]string, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if h := hs.takeSpare(); h != nil {
		// It may have been killed while it waited, and every job can be repeated.
		if results, err := hs.use(ctx, h, j); err == nil || ctx.Err() != nil {
			return results, err
		}
	}
	h, err := startHelper(hs.command)
	if err != nil {
		return nil, err
	}
	return hs.use(ctx, h, j)
}

func (hs *helpers) use(ctx context.Context, h *helper, j job) ([]string, error) {
	results, err := h.do(ctx, j)
	if err == nil && !hs.offer(h) {
		err = h.end()
	}
	return results, err
}
