package sriov

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredIntentOpens(t *testing.T) {
	in := leasetest.StoredIntent[intent](t, "vf/0000:01:10.6")
	check.Equal(t, []any{in.Netns.Cookie, in.Driver, in.Baseline.VLAN.EtherType}, []any{uint64(21), "igbvf", uint16(0x8100)})
}
