package nvmeof

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredIntentOpens(t *testing.T) {
	e := leasetest.StoredIntent[export](t, "volume/thin/pvc-35d13a26-6095-4da1-bacf-ad002876434b")
	check.Equal(t, []any{e.Image, e.Binding.NQN, e.Binding.Port, e.Binding.HostKey[0]}, []any{
		"/dev/lab/vol.pvc-35d13a26-6095-4da1-bacf-ad002876434b", leasePrefix + "3b73659c9fd9ba27ab689f1fc44592b5", uint16(4420), byte(0xf7),
	})
}
