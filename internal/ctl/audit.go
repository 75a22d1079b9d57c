package ctl

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

func (o *options) auditCommand() *cobra.Command {
	return o.command("audit", "Print the providers' audit logs, merged by time", (*fabric).audit)
}

func (f *fabric) audit(ctx context.Context, _ []string) error {
	records, err := gather(f, func(p wire.Provider) ([]audit.Record, error) {
		var log bytes.Buffer
		err := control.Stream(ctx, f.client, control.ProviderPeer(p), wire.AuditQuery, wire.Empty{}, func(chunk wire.AuditChunk) error {
			_, err := log.Write(chunk.Data)
			return err
		})
		return parseAudit(p, log.Bytes()), err
	})
	slices.SortStableFunc(records, func(a, b audit.Record) int { return a.Time.Compare(b.Time) })

	rows := [][]string{{"TIME", "PROVIDER", "EVENT", "LEASE", "RESOURCE", "HOLDER", "POD", "ACTOR", "DETAIL"}}
	for _, r := range records {
		lease := r.Lease.String()
		switch {
		case len(r.Leases) == 1:
			lease = r.Leases[0].String()
		case r.Lease == wire.LeaseID{}:
			lease = fmt.Sprintf("%d leases", len(r.Leases))
		}
		rows = append(rows, []string{timestamp(r.Time), r.Provider, string(r.Event), lease, string(r.Resource), r.Holder, podList(r.Pods), r.Actor, r.Detail})
	}
	return errors.Join(f.show(records, rows...), err)
}

// parseAudit shows a line that a crash cut short in its place, rather than hide it.
func parseAudit(p wire.Provider, log []byte) (records []audit.Record) {
	var last audit.Record
	for line := range bytes.Lines(log) {
		var r audit.Record
		if json.Unmarshal(line, &r) != nil {
			r = audit.Record{Time: last.Time, Provider: p.Name, Event: "damaged", Detail: string(bytes.TrimSpace(line))}
		}
		records, last = append(records, r), r
	}
	return records
}
