package ctl

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/internal/doctor"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

type findingView struct {
	Machine string `json:"machine"`
	Check   string `json:"check"`
	Verdict string `json:"verdict"`
	Detail  string `json:"detail"`
	Fix     string `json:"fix,omitempty"`
}

func viewFindings(machine string, findings ...wire.Finding) (views []findingView) {
	for _, f := range findings {
		views = append(views, findingView{machine, f.Check, f.Verdict.String(), f.Detail, f.Fix})
	}
	return views
}

func (o *options) doctorCommand() *cobra.Command {
	cmd := o.command("doctor", "Check each provider and its machine, and say how to mend what is wrong", (*fabric).examine)
	local, examineFabric := cmd.Flags().Bool("local", false, "check this machine alone, as before an install"), cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		f, err := o.prepare(cmd)
		if err != nil {
			return err
		}
		if *local {
			return f.report(viewFindings("local", doctor.Machine{Root: "/", HostRoot: "/"}.Examine()...))
		}
		err = examineFabric(cmd, args)
		if silent, ok := errors.AsType[unanswered](err); ok {
			return f.report(viewFindings(silent.server.Principal.String(), doctor.Unreached(silent.server.Address, err)))
		}
		return err
	}
	return cmd
}

func (f *fabric) examine(ctx context.Context, _ []string) error {
	if len(f.providers) == 0 {
		return errors.New("no provider has announced itself; read the log of one")
	}
	findings, err := gather(f, func(p wire.Provider) ([]findingView, error) {
		asked := time.Now()
		checkup, err := control.Call(ctx, f.client, control.ProviderPeer(p), wire.ProviderCheck, wire.Empty{})
		if err != nil {
			return viewFindings(p.Name, doctor.Unreached(p.Address, err)), nil
		}
		return viewFindings(p.Name, doctor.Judge(checkup, p.Address, asked, time.Now(), f.self.Trust().Authorities())...), nil
	})
	return errors.Join(err, f.report(findings))
}

func (f *fabric) report(findings []findingView) error {
	rows, failed := [][]string{{"MACHINE", "CHECK", "RESULT", "DETAIL"}}, 0
	for _, v := range findings {
		if rows = append(rows, []string{v.Machine, v.Check, v.Verdict, v.Detail}); v.Fix != "" {
			rows = append(rows, []string{" ", " ", "fix:", v.Fix})
		}
		if v.Verdict == wire.Broken.String() {
			failed++
		}
	}
	if err := f.show(findings, rows...); err != nil || failed == 0 {
		return err
	}
	return fmt.Errorf("%d of %d checks failed", failed, len(findings))
}
