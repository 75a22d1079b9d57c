package lease_test

import (
	"testing"
	"testing/synctest"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestRestartsNeitherExtendNorShortenALease(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		time.Sleep(ttl / 2)
		r.renew(id)
		r.kernel.On(leasetest.Bind, broken)
		r.machine.with(func() { r.machine.wallStep = -time.Hour })
		for range 6 {
			r.restart(ttl / 6)
		}
		check.Is(t, r.try(token(disk, "b")), wire.Held)
		r.wantCutOffIn(id, grace)
	})
}

func TestALeaseThatRanOutWhileTheProviderWasDownEndsAtOnce(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		r.restart(ttl + grace)
		r.wantState(id, wire.StateEnded, wire.ReasonExpired)
		check.Equal(t, r.kernel.Bound(id), false)
	})
}

func TestABindingThatIsGoneIsNotRebuiltWithinABoot(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		r.kernel.Wipe()
		r.restart(0)
		r.wantState(id, wire.StateEnded, wire.ReasonBindingLost)
		check.Equal(t, r.kernel.Bound(id), false)
	})
}

func TestACrashInTheMiddleOfAStepIsFinishedAfterwards(t *testing.T) {
	for step, reason := range map[leasetest.Step]wire.Reason{leasetest.Bind: wire.ReasonFailed, leasetest.Teardown: wire.ReasonFreed} {
		test(t, func(t *testing.T, r *rig) {
			tok, crashed, table := token(disk, "a"), make(chan struct{}), r.Table
			defer close(crashed)
			r.kernel.On(step, func(lease.Lease) error { <-crashed; return errBroken })
			go func() {
				if _, err := table.Alloc(t.Context(), tok, wire.Params{}); err == nil {
					_ = table.Free(t.Context(), "n1", tok.ID, false)
				}
			}()
			synctest.Wait()
			check.Equal(t, r.kernel.Bound(tok.ID), true)

			r.kernel.On(step, nil)
			thaw := r.machine.freeze() // A dying process writes nothing more.
			r.Close()
			thaw()
			r.open()
			r.wantState(tok.ID, wire.StateEnded, reason)
			check.Equal(t, r.kernel.Bound(tok.ID), false)
		})
	}
}

func TestARebootEndsLocalLeasesAndWallTimeDecidesTheRest(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		expired := r.grant(otherDisk, "a")
		time.Sleep(ttl / 2)
		local, export := r.grant(vf, "a"), r.grant(disk, "a")

		r.reboot(ttl)
		r.wantState(local, wire.StateEnded, wire.ReasonReboot)
		r.wantState(expired, wire.StateEnded, wire.ReasonExpired)
		check.Equal(t, r.kernel.Bound(expired), false)
		r.restart(0)
		r.wantCutOffIn(export, grace)
		r.grant(vf, "a")
	})
}

func TestAPowerLossCanOnlyShortenALease(t *testing.T) {
	test(t, func(_ *testing.T, r *rig) {
		id := r.grant(disk, "a")
		time.Sleep(ttl / 2)
		r.renew(id)
		r.machine.with(func() { clear(r.machine.deadlines) })
		r.reboot(0)
		r.wantCutOffIn(id, ttl/2+grace)
	})
}

func TestADamagedRecordStopsTheStart(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		r.grant(disk, "a")
		r.machine.with(func() { r.machine.data["leases"]["x"] = []byte{1} })
		_, err := lease.Open(lease.Config{Store: r.machine, Deadlines: r.machine, Clock: r.machine})
		check.Is(t, err, wire.Malformed)
	})
}
