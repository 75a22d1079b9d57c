package lease

import "fabricbios.io/fabricbios/pkg/wire"

// A node has about a hundred pods. These bound what one holder can make a provider keep.
const maxLive, maxRecords = 1 << 14, 1 << 16

// A share counts one holder's leases that have not ENDED, and all that are on record.
type share struct{ live, records int }

// The callers of these hold mu.

func (t *Table) add(e *entry) {
	t.entries[e.Lease.ID] = e
	t.count(e, share{records: 1})
}

func (t *Table) forget(e *entry) {
	delete(t.entries, e.Lease.ID)
	t.count(e, share{records: -1})
}

func (t *Table) count(e *entry, change share) {
	s := t.shares[e.Lease.Holder]
	if s = (share{s.live + change.live, s.records + change.records}); s.records == 0 {
		delete(t.shares, e.Lease.Holder)
	} else {
		t.shares[e.Lease.Holder] = s
	}
}

func (t *Table) checkShare(holder string) error {
	if t.shares[holder].live >= maxLive {
		return wire.Errorf(wire.Exhausted, "%q holds %d leases of this provider, which is the limit", holder, maxLive)
	}
	return t.checkRecords(holder)
}

func (t *Table) checkRecords(holder string) error {
	if t.shares[holder].records >= maxRecords {
		return wire.Errorf(wire.Exhausted, "%q has %d recent leases on record, which is the limit", holder, maxRecords)
	}
	return nil
}
