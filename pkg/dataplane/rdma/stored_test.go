package rdma

import (
	"testing"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredIntentOpens(t *testing.T) {
	check.Equal(t, leasetest.StoredIntent[intent](t, "rdma/rxe0"), intent{PID: 8255})
	nic := leasetest.StoredIntent[cgroup.Access](t, "nic/rxe0")
	check.Equal(t, []any{nic.Devices, nic.Pod.Marks}, []any{[]cgroup.Device{{Major: 231, Minor: 192}}, []string{"3HQESQ43AVLOXTAKWL3YVDERJ5"}})
}
