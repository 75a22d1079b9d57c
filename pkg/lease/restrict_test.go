package lease_test

import (
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

func (r *rig) restrict(restriction wire.Restriction, lift bool) {
	r.t.Helper()
	check.OK(r.t, r.Restrict(wire.RestrictRequest{Restriction: restriction, Lift: lift}, "operator/test"))
}

func TestARestrictionLastsUntilLiftedAndSparesWhatIsHeld(t *testing.T) {
	for _, c := range []struct {
		wire.Restriction
		refusal wire.Status
	}{
		{wire.Restriction{Resource: otherDisk, Note: "why"}, wire.Exhausted},
		{wire.Restriction{Resource: wire.KindVolume.Resource(), Note: "why"}, wire.Exhausted},
		{wire.Restriction{Holder: "n1", Note: "why"}, wire.Barred},
	} {
		test(t, func(t *testing.T, r *rig) {
			held := r.grant(disk, "holder")
			r.restrict(c.Restriction, false)
			r.restart(0)
			err := r.try(token(otherDisk, "next"))
			check.Is(t, err, c.refusal)
			check.Says(t, err, "(why)")
			check.Equal(t, r.renew(held).Status, wire.OK)

			r.restrict(c.Restriction, true)
			r.restart(0)
			r.grant(otherDisk, "next")
		})
	}
}

func TestACordonCoversWholeNamesOnly(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		r.restrict(wire.Restriction{Resource: disk[:len(disk)-1]}, false)
		r.restrict(wire.Restriction{Holder: "n"}, false)
		r.grant(disk, "pod")
		check.Is(t, r.Restrict(wire.RestrictRequest{}, ""), wire.Invalid)
	})
}

func TestASuspensionEndsByItself(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		r.Suspend(time.Minute)
		check.Says(t, r.try(token(disk, "pod")), "drained")
		time.Sleep(time.Minute)
		r.grant(disk, "pod")
	})
}
