package nvmeof

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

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
	failures, err := t.helpers.do(ctx, j)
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

// RunHelper is the body of the process that TargetConfig.Helper starts. It takes jobs until its input ends.
func RunHelper(in io.Reader, out io.Writer) error {
	for jobs := json.NewDecoder(in); jobs.More(); {
		var j job
		if err := jobs.Decode(&j); err != nil {
			return err
		}
		results, err := j.take()
		if err == nil {
			err = json.NewEncoder(out).Encode(results)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (j job) take() ([]string, error) {
	if j.Step == stepList {
		return listExports()
	}
	phases, ok := map[step][]func(export) error{
		// Every subsystem is built before the first link opens the port.
		stepExport: {export.build, export.link, export.anchor},
		stepCheck:  {export.check},
		stepCutOff: {export.cutOff},
		stepRemove: {export.cutOff, export.remove},
	}[j.Step]
	if !ok {
		return nil, fmt.Errorf("no step %q", j.Step)
	}
	exports, failures := make([]export, len(j.Intents)), make([]string, len(j.Intents))
	for i, intent := range j.Intents {
		if err := wire.Unmarshal(intent, &exports[i]); err != nil {
			return nil, err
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
	return failures, nil
}
