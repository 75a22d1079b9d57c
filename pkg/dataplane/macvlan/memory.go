package macvlan

import (
	"maps"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// memory knows the leases whose teardown has not begun. A nil one knows nothing.
type memory struct {
	capacities host.Capacities
	mu         sync.Mutex
	live       map[wire.LeaseID]tenancy
}

func (m *memory) capacity(link string) uint64 {
	if m == nil {
		return 0
	}
	return m.capacities.Of(link)
}

func (m *memory) with(fn func()) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		fn()
	}
}

func (m *memory) remember(t tenancy) { m.with(func() { m.live[t.ID] = t }) }

func (m *memory) forget(t tenancy) { m.with(func() { delete(m.live, t.ID) }) }

func (m *memory) any(match func(tenancy) bool) (found bool) {
	m.with(func() { found = slices.ContainsFunc(slices.Collect(maps.Values(m.live)), match) })
	return found
}

// owns reports whether a link in the pod is the lease's, whatever the pod has renamed it to.
func (t tenancy) owns(link netlink.Link) bool {
	a := link.Attrs()
	sameIndex := t.Binding.Link != nil && a.Index == int(t.Binding.Link.Index)
	return link.Type() == "macvlan" && (sameIndex || a.Alias == host.LinkAlias(t.ID) || a.Name == host.StagingName(t.ID))
}

func (t tenancy) isAmong(links []netlink.Link) bool { return slices.ContainsFunc(links, t.owns) }

// sharesLower reports whether a link outside the host is a macvlan on the same link of the host.
func (t tenancy) sharesLower(link netlink.Link) bool {
	return isMacvlan(link) && link.Attrs().NetNsID >= 0 && uint32(link.Attrs().ParentIndex) == t.Lower
}

// isStray reports whether a link gives a pod what a lease does, and no other lease accounts
// for it. A macvlan that is stacked on the leased one is such a link, and outlives it.
func (m *memory) isStray(link netlink.Link, t tenancy) bool {
	accounts := func(other tenancy) bool {
		return other.Cookie == t.Cookie && other.Lower == t.Lower && other.owns(link)
	}
	return m != nil && t.sharesLower(link) && !slices.Contains(t.Foreign, uint32(link.Attrs().Index)) && !m.any(accounts)
}
