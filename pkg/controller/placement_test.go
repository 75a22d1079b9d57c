package controller

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestPlacement(t *testing.T) {
	provider := func(name string, resources ...wire.Resource) wire.Announcement {
		return wire.Announcement{Provider: wire.Provider{Name: name}, Resources: resources}
	}
	cluster := []wire.Announcement{
		provider("here", wire.Resource{ID: "rdma/a", Capacity: 10}),
		provider("mem-1", wire.Resource{ID: "rdma/a", Capacity: 10, Used: 7}, wire.Resource{ID: "rdma/b", Capacity: 10, Fence: &wire.Fence{}}),
		provider("mem-2", wire.Resource{ID: "rdma/c", Capacity: 10}, wire.Resource{ID: "gpudirect/g", Capacity: 10}),
	}
	for want, p := range map[string]Placement{
		"mem-2 rdma/c":      {},
		"here rdma/a":       {Pool: []string{"*/a"}},
		"mem-2 gpudirect/g": {Kind: wire.KindGPUDirect, Pool: []string{"MEM-*"}},
	} {
		grant, err := p.place(cluster, "here", wire.Pod{UID: "pod"}, wire.Terms{Size: 4})
		check.OK(t, err)
		check.Equal(t, grant.Provider.Name+" "+string(grant.Resource), want)
	}
	_, err := Placement{Pool: []string{"mem-1"}}.place(cluster, "here", wire.Pod{UID: "pod"}, wire.Terms{Size: 4})
	check.Is(t, err, wire.Exhausted)
}
