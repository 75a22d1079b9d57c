package ctl

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

// How a log is cut into chunks does not change what is read from it.
func FuzzAuditLog(f *testing.F) {
	f.Add([]byte(`{"event":"bind","holder":"n1"}`+"\n{\"eve\n"+`{"event":"renew","leases":["00000000000000000000000000000001"]}`), uint8(9))
	f.Fuzz(func(t *testing.T, log []byte, cut uint8) {
		whole, parts := auditReader{chosen: map[wire.LeaseID]bool{}}, auditReader{chosen: map[wire.LeaseID]bool{}}
		at := min(int(cut), len(log))
		whole.feed(log)
		parts.feed(log[:at])
		parts.feed(log[at:])
		whole.flush()
		parts.flush()
		check.Equal(t, parts.records, whole.records)
	})
}
