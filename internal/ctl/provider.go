package ctl

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

func (o *options) providerCommand() *cobra.Command {
	return group("provider", "Find providers, and add them from outside the cluster", o.discoverCommand(),
		o.command("invite NAME", "Print a token with which a machine joins, once, within an hour", (*fabric).invite))
}

func (f *fabric) invite(ctx context.Context, args []string) error {
	if f.server.Address == "" {
		return errors.New("only the controller invites; give --server")
	}
	invitation, err := control.Call(ctx, f.client, f.server, wire.ProviderInvite, wire.InviteRequest{Name: strings.ToLower(strings.TrimSpace(args[0]))})
	switch {
	case err != nil:
	case f.json:
		err = f.show(invitation)
	default:
		_, err = fmt.Fprintln(f.out, invitation.Token)
	}
	return err
}
