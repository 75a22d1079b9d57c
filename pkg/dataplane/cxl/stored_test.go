package cxl

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
)

func TestAStoredIntentOpens(t *testing.T) {
	in := leasetest.StoredIntent[intent](t, "cxl/region0.0")
	check.Equal(t, []any{in.Slice, in.Pod.Marks}, []any{slice{"region0", span{0x390000000, 32 << 20}}, []string{"EQGOFCKBXZUE56KZZ4OV3CBK2U"}})
}
