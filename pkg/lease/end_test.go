package lease_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/leasetest"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestExpiryFiresAtTheDeadlinePlusGrace(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		time.Sleep(ttl + grace - 1)
		check.Equal(t, r.renew(id), wire.Renewal{})
		r.machine.with(func() { r.machine.wallStep = time.Hour }) // Which must not matter.
		r.wantCutOffIn(id, ttl+grace)
		check.Equal(t, r.renew(id), wire.Renewal{Status: wire.LeaseEnded, Reason: wire.ReasonExpired})
		r.wantEvents(audit.Bind, audit.Renew, audit.Expire, audit.Teardown)
		r.grant(disk, "a")
	})
}

func TestNoRenewalAfterASuspendThatOutlastedTheLease(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		synctest.Wait()
		r.machine.with(func() { r.machine.bootedAt = r.machine.bootedAt.Add(-time.Hour) })
		check.Equal(t, r.renew(id).Status, wire.LeaseEnded)
	})
}

func TestOnlyTheHolderActsOnALease(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		time.Sleep(ttl)
		check.Equal(t, r.Renew("n2", []wire.LeaseID{id, {}}), []wire.Renewal{{Status: wire.NotHolder}, {Status: wire.NotFound}})
		check.Is(t, r.Free(t.Context(), "n2", id, false), wire.NotHolder)
		check.Is(t, r.Connect("n2", id, wire.QueuePair{}), wire.NotHolder)
		check.Is(t, r.Leave("n2", id, "a"), wire.NotHolder)
		r.wantCutOffIn(id, grace)
	})
}

func TestRevocationSticks(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		earlier, id := token(disk, "a"), r.grant(disk, "a")
		check.OK(t, r.Join(id, token(disk, "b")))
		check.OK(t, r.Join(id, token(disk, "left")))
		check.OK(t, r.Leave("n1", id, "left"))
		check.Equal(t, r.revoke(id).State, wire.StateEnded)
		r.revoke(r.grant("vf/any", "a"))

		r.reboot(48 * time.Hour)
		check.Is(t, r.try(earlier), wire.Barred)
		check.Is(t, r.try(token(disk, "b")), wire.Barred)
		check.Is(t, r.try(token("vf/any", "a")), wire.Barred)
		check.Is(t, r.Join(r.grant(disk, "left"), token(disk, "a")), wire.Barred)
		r.grant(otherDisk, "a")
	})
}

func TestRevokingAnEndedLeaseStillBars(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id := r.grant(disk, "a")
		r.free(id)
		r.revoke(id)
		check.Is(t, r.try(token(disk, "a")), wire.Barred)
		r.wantEvents(audit.Bind, audit.Free, audit.Teardown, audit.Revoke)
	})
}

func TestACutOffDoesNotWaitForTheDiskButItsConfirmationDoes(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		id, renewed := r.grant(disk, "a"), make(chan wire.Renewal)
		thaw := r.machine.freeze()
		go func() { renewed <- r.renew(id) }()
		synctest.Wait()

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		_, err := r.Revoke(ctx, id, "operator/test", "")
		check.Is(t, err, wire.Unavailable)
		check.Equal(t, r.kernel.Bound(id), false)
		check.Is(t, r.try(token(disk, "b")), wire.Held)

		thaw()
		check.Equal(t, <-renewed, wire.Renewal{Status: wire.LeaseEnded, Reason: wire.ReasonRevoked})
		r.revoke(id)
		r.restart(0)
		check.Is(t, r.try(token(disk, "a")), wire.Barred)
		r.grant(disk, "b")
	})
}

func TestAFailedTeardownFencesUntilRemediation(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		r.kernel.On(leasetest.Teardown, broken)
		id := r.grant(memory, "a")
		check.Equal(t, r.revoke(id).Fence, &wire.Fence{Resource: memory, Cause: "broken", CutOff: true, Since: time.Now()})
		r.grant(otherDisk, "b")

		r.reboot(0)
		check.Is(t, r.try(token(memory, "b")), wire.Fenced)
		check.Is(t, r.Remediate(memory, "operator/test"), wire.Fenced)
		r.kernel.On(leasetest.Teardown, nil)
		time.Sleep(time.Hour) // Time alone clears nothing.
		check.Equal(t, r.fenceOn(memory).Cause, "broken")

		check.OK(t, r.Remediate(memory, "operator/test"))
		r.restart(0)
		r.wantState(id, wire.StateEnded, wire.ReasonRevoked)
		r.grant(memory, "b")
		check.Is(t, r.Remediate(memory, "operator/test"), wire.NotFound)
	})
}

func TestAStuckTeardownFencesAndDelaysNobody(t *testing.T) {
	test(t, func(t *testing.T, r *rig) {
		stuck, unstick := r.grant(disk, "a"), make(chan struct{})
		neighbour := r.grant(otherDisk, "b")
		r.kernel.On(leasetest.Teardown, func(lease.Lease) error { <-unstick; return nil })
		r.kernel.On(leasetest.Fence, func(lease.Lease) error { return context.DeadlineExceeded })
		go func() { _ = r.Free(t.Context(), "n1", stuck, false) }()

		r.wantState(stuck, wire.StateEnding, wire.ReasonFreed)
		check.Equal(t, r.renew(stuck).Status, wire.LeaseEnded)
		check.Equal(t, r.renew(neighbour), wire.Renewal{})
		check.Is(t, r.try(token(disk, "c")), wire.Held)

		time.Sleep(31 * time.Second)
		fence := r.fenceOn(memory)
		check.Equal(t, []any{fence.Resource, fence.CutOff}, []any{wire.KindVolume.Resource(), false})
		check.Is(t, r.try(token(memory, "c")), wire.Fenced)
		check.Is(t, r.Remediate(disk, "operator/test"), wire.Fenced)

		close(unstick)
		check.OK(t, r.Remediate(wire.KindVolume.Resource(), "operator/test"))
		r.grant(disk, "c")
	})
}
