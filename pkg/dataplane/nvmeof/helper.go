package nvmeof

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"slices"
	"syscall"

	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Every configfs step runs in a helper process. Disabling a namespace waits for
// its disk without limit, uninterruptibly and with nvmet's lock held, and a process
// that is blocked there, or behind it, cannot exit or be replaced.

type step string

const (
	stepExport step = "export"
	stepCheck  step = "check"
	stepCutOff step = "cut-off"
	stepRemove step = "remove"
	stepList   step = "list"
)

// A job goes to the helper's standard input, which keeps its keys out of the process list.
type job struct {
	Step    step     `json:"step"`
	Intents [][]byte `json:"intents"`
}

// run has a helper take one step for each lease, and returns their errors in order.
func (t *Target) run(ctx context.Context, s step, leases ...lease.Lease) []error {
	if len(leases) == 0 {
		return nil
	}
	j := job{Step: s}
	for _, l := range leases {
		j.Intents = append(j.Intents, l.Intent)
	}
	failures, err := t.spawn(ctx, j)
	if err != nil || len(failures) != len(leases) {
		return slices.Repeat([]error{fmt.Errorf("nvmet %s: the helper failed: %w", s, err)}, len(leases))
	}
	errs := make([]error, len(leases))
	for i, failure := range failures {
		if failure != "" {
			errs[i] = fmt.Errorf("nvmet %s: %s", s, failure)
		}
	}
	return errs
}

func (t *Target) spawn(ctx context.Context, j job) (results []string, _ error) {
	input, err := json.Marshal(j)
	if err != nil {
		return nil, err
	}
	// A helper must not go on exporting after the daemon's death, when its successor
	// may be tearing down. The signal is tied to this thread, so hold on to it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd := exec.CommandContext(ctx, t.cfg.Helper[0], t.cfg.Helper[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	cmd.Stdin = bytes.NewReader(input)
	output, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return nil, fmt.Errorf("%w: %s", err, bytes.TrimSpace(exit.Stderr))
	}
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(output, &results)
	return results, err
}

// RunHelper is the body of the process that TargetConfig.Helper starts.
func RunHelper(in io.Reader, out io.Writer) error {
	var j job
	if err := json.NewDecoder(in).Decode(&j); err != nil {
		return err
	}
	if j.Step == stepList {
		lines, err := listExports()
		return errors.Join(err, json.NewEncoder(out).Encode(lines))
	}
	return j.take(out)
}

func (j job) take(out io.Writer) error {
	phases, ok := map[step][]func(export) error{
		// Every subsystem is built before the first link opens the port.
		stepExport: {export.build, export.link, export.anchor},
		stepCheck:  {export.check},
		stepCutOff: {export.cutOff},
		stepRemove: {export.cutOff, export.remove},
	}[j.Step]
	if !ok {
		return fmt.Errorf("no step %q", j.Step)
	}
	exports, failures := make([]export, len(j.Intents)), make([]string, len(j.Intents))
	for i, intent := range j.Intents {
		if err := wire.Unmarshal(intent, &exports[i]); err != nil {
			return err
		}
	}
	if j.Step == stepExport && len(exports) > 1 {
		if gate, err := refuseConnections(exports); err == nil { // Without BPF, most of the hosts still get their exports back.
			defer gate.Close()
		}
	}
	for _, phase := range phases {
		for i, e := range exports {
			if failures[i] != "" {
				continue
			}
			if err := phase(e); err != nil {
				failures[i] = err.Error()
			}
		}
	}
	return json.NewEncoder(out).Encode(failures)
}
