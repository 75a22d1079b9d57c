package ctl

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/wire"
)

// completionTime keeps a provider that is down from hanging the shell.
const completionTime = 2 * time.Second

// complete offers a command's one argument. A completion has nowhere to show an error.
func (o *options) complete(list func(*fabric, context.Context) []cobra.Completion) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, start string) ([]cobra.Completion, cobra.ShellCompDirective) {
		if remote, _ := o.throughKubernetes(cmd); remote {
			_ = o.forward([]string{cobra.ShellCompRequestCmd}, cmd, append(args, start))
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTime)
		defer cancel()
		f, err := o.connect(ctx, cmd)
		if err != nil {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		defer f.client.Close()
		return slices.DeleteFunc(list(f, ctx), func(c string) bool { return len(args) > 0 || !strings.HasPrefix(c, start) }), cobra.ShellCompDirectiveNoFileComp
	}
}

func (f *fabric) leaseIDs(ctx context.Context) (ids []cobra.Completion) {
	leases, _ := f.queryLeases(ctx, wire.QueryRequest{})
	for _, l := range leases {
		ids = append(ids, cobra.CompletionWithDesc(l.ID.String(), cell(fmt.Sprint(l.Resource, " for ", podList(l.Pods)))))
	}
	return ids
}

func (f *fabric) fencedIDs(ctx context.Context) (ids []cobra.Completion) {
	resources, _ := f.queryResources(ctx)
	for _, r := range resources {
		if r.Fence != nil {
			ids = append(ids, cobra.CompletionWithDesc(cell(string(r.ID)), "on "+r.Provider))
		}
	}
	return ids
}
