package gpu

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredIntentOpens(t *testing.T) {
	ten := leasetest.StoredIntent[tenant](t, "gpu/GPU-00000000-0000-0000-0000-000000000000")
	check.Equal(t, []any{ten.GPU, ten.Access.Pod.Cgroup, len(ten.Access.Devices)}, []any{
		"GPU-00000000-0000-0000-0000-000000000000", "/sys/fs/cgroup/kubepods/besteffort/poded43b48f-3046-4bc2-951e-f966b932c01c", 1,
	})
}
