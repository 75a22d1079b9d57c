package ctl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

type restrictionView struct {
	Provider string          `json:"provider"`
	Resource wire.ResourceID `json:"resource,omitempty"`
	Node     string          `json:"node,omitempty"`
	Note     string          `json:"note,omitempty"`
}

// restrictionCommand returns a command that imposes, or lifts, a restriction on its one argument.
func (o *options) restrictionCommand(use, short string, lift bool, run func(*fabric, context.Context, string, wire.RestrictRequest) error) *cobra.Command {
	request := wire.RestrictRequest{Lift: lift}
	cmd := o.command(use, short, func(f *fabric, ctx context.Context, args []string) error {
		return run(f, ctx, strings.TrimSpace(args[0]), request)
	})
	cmd.Flags().StringVar(&request.Restriction.Note, "note", "", "`text` for the audit log, and for whoever is refused")
	return cmd
}

func (o *options) nodeCommand() *cobra.Command {
	return group("node", "Keep a node from leasing",
		o.restrictionCommand("deny NAME", "Refuse a node every new lease; lease revoke --node ends those that it has", false, (*fabric).deny),
		o.restrictionCommand("allow NAME", "Let a denied node lease again", true, (*fabric).deny),
		o.command("denied", "List the nodes that each provider refuses", (*fabric).listDenied))
}

func (f *fabric) cordon(ctx context.Context, id string, request wire.RestrictRequest) error {
	resource := wire.ResourceID(strings.TrimSuffix(id, "/"))
	request.Restriction.Resource = resource
	resources, unasked := f.queryResources(ctx)
	var holders []wire.Provider
	for _, r := range resources {
		// A cordon is listed under its own name, and is lifted by that alone.
		if request.Lift && r.ID == resource && r.cordoned || !request.Lift && resource.Covers(r.ID) {
			holders = append(holders, r.provider)
		}
	}
	switch f.providers = slices.Compact(holders); {
	case len(f.providers) == 0 && request.Lift:
		return errors.Join(fmt.Errorf("%q is not cordoned; see fabricctl resource list", id), unasked)
	case len(f.providers) == 0:
		return errors.Join(fmt.Errorf("no resource %q; see fabricctl resource list", id), unasked)
	case len(f.providers) > 1 || unasked != nil:
		return errors.Join(fmt.Errorf("%s may be on several providers; choose one with --provider", id), unasked)
	}
	if err := f.restrict(ctx, request); err != nil || !request.Lift {
		return err
	}
	return f.checkUncordoned(ctx, resource)
}

// checkUncordoned fails if a wider cordon still covers a resource.
func (f *fabric) checkUncordoned(ctx context.Context, resource wire.ResourceID) error {
	resources, err := f.queryResources(ctx)
	if i := slices.IndexFunc(resources, func(r resourceView) bool { return r.ID == resource && r.cordoned }); i >= 0 {
		return fmt.Errorf("%s still takes no lease: %s", resource, resources[i].Reason)
	}
	return err
}

// deny also tells the controller, whose refusal of tokens covers providers that are away or yet to join.
func (f *fabric) deny(ctx context.Context, name string, request wire.RestrictRequest) error {
	node := identity.Principal{Role: identity.Agent, Name: strings.ToLower(name)}
	request.Restriction.Holder = node.Name
	if err := errors.Join(node.Validate(), request.Restriction.Validate()); err != nil {
		return err
	}
	var err error
	if f.server.Role == identity.Controller {
		_, err = control.Call(ctx, f.client, f.server, wire.Restrict, request)
	}
	if !slices.ContainsFunc(f.providers, func(p wire.Provider) bool { return p.Name == node.Name }) {
		fmt.Fprintf(f.errOut, "%s's own provider was not told: check the name, or repeat this when it is back\n", node.Name)
	}
	return errors.Join(err, f.restrict(ctx, request))
}

func (f *fabric) restrict(ctx context.Context, request wire.RestrictRequest) error {
	r := request.Restriction
	done, err := gather(f, func(p wire.Provider) ([]restrictionView, error) {
		if _, err := control.Call(ctx, f.client, control.ProviderPeer(p), wire.Restrict, request); err != nil {
			return nil, err
		}
		return []restrictionView{{p.Name, r.Resource, r.Holder, r.Note}}, nil
	})
	outcome := "%s grants no new lease for %s"
	if request.Lift {
		outcome = "%s has lifted the restriction on %s"
	}
	var rows [][]string
	for _, v := range done {
		rows = append(rows, []string{fmt.Sprintf(outcome, v.Provider, v.Node+string(v.Resource))})
	}
	return errors.Join(f.show(done, rows...), err)
}

func (f *fabric) listDenied(ctx context.Context, _ []string) error {
	denials, err := gather(f, func(p wire.Provider) (views []restrictionView, _ error) {
		err := control.Stream(ctx, f.client, control.ProviderPeer(p), wire.RestrictionQuery, wire.Empty{}, func(page wire.Restrictions) error {
			for _, r := range page.Restrictions {
				if r.Holder != "" {
					views = append(views, restrictionView{Provider: p.Name, Node: r.Holder, Note: r.Note})
				}
			}
			return nil
		})
		return views, err
	})
	rows := [][]string{{"PROVIDER", "NODE", "NOTE"}}
	for _, v := range denials {
		rows = append(rows, []string{v.Provider, v.Node, v.Note})
	}
	return errors.Join(f.show(denials, rows...), err)
}
