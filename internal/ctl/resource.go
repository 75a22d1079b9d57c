package ctl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/internal/describe"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

type resourceView struct {
	ID       wire.ResourceID `json:"id"`
	Type     string          `json:"type,omitempty"`
	Provider string          `json:"provider"`
	State    string          `json:"state"`
	Leases   uint32          `json:"leases"`
	Capacity uint64          `json:"capacity,omitempty"`
	Used     uint64          `json:"used,omitempty"`
	// Reason explains FENCED, CORDONED and UNAVAILABLE.
	Reason string      `json:"reason,omitempty"`
	Fence  *fenceView  `json:"fence,omitempty"`
	Device *deviceView `json:"device,omitempty"`

	provider wire.Provider
	cordoned bool
}

type deviceView struct {
	Model        string  `json:"model,omitempty"`
	PCIPath      string  `json:"pciPath,omitempty"`
	NUMA         *uint16 `json:"numa,omitempty"`
	Shares       uint16  `json:"shares,omitempty"`
	ComputeUnits uint32  `json:"computeUnits,omitempty"`
}

func viewResource(p wire.Provider, r wire.Resource) resourceView {
	v := resourceView{
		ID: r.ID, Provider: p.Name, Leases: r.Leases, Capacity: r.Capacity, Used: r.Used,
		Fence: (*fenceView)(r.Fence), Device: (*deviceView)(r.Device), provider: p, cordoned: r.Cordoned,
	}
	if r.Type != 0 {
		v.Type = r.Type.String()
	}
	v.State, v.Reason = describe.Resource(r)
	return v
}

func (o *options) resourceCommand() *cobra.Command {
	remediate := o.command("remediate ID", "Tear a FENCED resource down again, reset and test it if it is a GPU, and clear its fence if that is verified", (*fabric).remediate)
	remediate.ValidArgsFunction = o.complete((*fabric).fencedIDs)
	return group("resource", "List resources, cordon them and clear fences", o.command("list", "List what each provider has", (*fabric).listResources), remediate,
		o.restrictionCommand("cordon ID", "Refuse new leases on a resource, or on all below it, as with gpu or volume/POOL", false, (*fabric).cordon),
		o.restrictionCommand("uncordon ID", "Lift a cordon", true, (*fabric).cordon))
}

func (f *fabric) queryResources(ctx context.Context) ([]resourceView, error) {
	return gather(f, func(p wire.Provider) (views []resourceView, _ error) {
		err := control.Stream(ctx, f.client, control.ProviderPeer(p), wire.ResourceQuery, wire.Empty{}, func(page wire.Resources) error {
			for _, r := range page.Resources {
				views = append(views, viewResource(p, r))
			}
			return nil
		})
		return views, err
	})
}

func (f *fabric) listResources(ctx context.Context, _ []string) error {
	resources, err := f.queryResources(ctx)
	rows := [][]string{{"PROVIDER", "ID", "TYPE", "STATE", "LEASES", "REASON"}}
	for _, r := range resources {
		rows = append(rows, []string{r.Provider, string(r.ID), r.Type, r.State, strconv.Itoa(int(r.Leases)), r.Reason})
	}
	return errors.Join(f.show(resources, rows...), err)
}

func (f *fabric) remediate(ctx context.Context, args []string) error {
	id := wire.ResourceID(strings.TrimSpace(args[0]))
	resources, err := f.queryResources(ctx)
	resources = slices.DeleteFunc(resources, func(r resourceView) bool { return r.ID != id })
	fenced := slices.DeleteFunc(slices.Clone(resources), func(r resourceView) bool { return r.Fence == nil })
	switch {
	case len(resources) == 0:
		return errors.Join(fmt.Errorf("no resource %q; see fabricctl resource list", id), err)
	case len(fenced) == 0:
		return errors.Join(fmt.Errorf("%s is not fenced", id), err)
	case len(fenced) > 1:
		return fmt.Errorf("%s is fenced on %d providers; choose one with --provider", id, len(fenced))
	}
	r := fenced[0]
	if _, err := control.Call(ctx, f.client, control.ProviderPeer(r.provider), wire.ResourceRemediate, wire.RemediateRequest{Resource: id}); err != nil {
		return err
	}
	return f.show(map[string]any{"id": id, "provider": r.Provider}, []string{fmt.Sprintf("%s on %s is remediated and takes leases again", id, r.Provider)})
}
