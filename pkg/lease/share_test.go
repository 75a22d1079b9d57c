package lease_test

import (
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestOneHolderCannotFillAProvider(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		var last wire.LeaseID
		for range 1 << 14 {
			last = r.grant(memory, "pod")
		}
		check.Says(t, r.try(token(memory, "pod")), wire.Exhausted.Error(), "16384 leases")
		check.Equal(t, r.renew(last).Status, wire.OK)
		other := token(memory, "pod")
		other.Holder = "n2"
		check.OK(t, r.try(other))
		r.free(last)
		r.free(r.grant(memory, "pod"))

		for range 1<<16 - 1<<14 - 1 {
			check.OK(t, r.Spend(t.Context(), token(memory, "pod")))
		}
		check.Says(t, r.try(token(memory, "pod")), "65536 recent leases")
		check.Is(t, r.Spend(t.Context(), token(memory, "pod")), wire.Exhausted)
		time.Sleep(7 * time.Minute)
		r.grant(memory, "pod")
	})
}
