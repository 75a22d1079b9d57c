package macvlan

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredIntentOpens(t *testing.T) {
	check.Equal(t, leasetest.StoredIntent[intent](t, "macvlan/eth1"),
		intent{Path: "/var/run/netns/pod-0f52c97d-47fa-4cb3-ad1f-0f84c570fb38", Inode: 0xf0000341, Cookie: 23, Lower: 3})
}
