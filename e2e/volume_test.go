//go:build e2e

package e2e

import (
	"slices"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

func wantResourceState(t *testing.T, id, state string) {
	t.Helper()
	type resource struct{ ID, State string }
	// This goes the way that the manual gives, through the controller's container.
	var all []resource
	eventually(t, "the providers answer", func() error {
		out, err := lab("", "kubectl", "-n", "fabricbios", "exec", "deploy/fabricbios-controller", "--", "fabricctl", "resource", "list", "-o", "json")
		if err == nil {
			all = decode[[]resource](t, out)
		}
		return err
	})
	if !slices.Contains(all, resource{id, state}) {
		t.Fatalf("%s is not %s in %v", id, state, all)
	}
}

func TestFence(t *testing.T) {
	s := newScene(t)
	old := s.start(t, wire.OnLossDelete, volume)[0]
	l, written := leasesOf(t, old)[0], old.records(t)
	subsystem := on(t, "n2", "ls -d /sys/kernel/config/nvmet/subsystems/*"+l.ID.String())
	on(t, "n2", "mkdir "+subsystem+"/namespaces/2")

	_, err := fabricctl("lease", "revoke", l.ID.String())
	check.Says(t, err, "FENCED: access is cut off")
	wantResourceState(t, l.Resource, "FENCED")
	next := s.replacement(t, old)
	next.awaitEvent(t, "FailedMount", wire.Fenced.Error())

	restart(t, "n2", "fabricbiosd")
	wantResourceState(t, l.Resource, "FENCED")
	_, err = fabricctl("resource", "remediate", l.Resource)
	check.Says(t, err, "namespaces/2 is not ours")
	wantResourceState(t, l.Resource, "FENCED")

	on(t, "n2", "rmdir "+subsystem+"/namespaces/2")
	must(t, "", "fabricctl", "resource", "remediate", l.Resource)
	next.working(t).hasRecords(t, written)
	wantResourceState(t, l.Resource, "LEASED")
	storiesOf(t, l)[0].want(t, audit.Bind, audit.Revoke, audit.Fence, audit.Remediate, audit.Remediate)
}

// A volume's lease serves all of a node's pods, and a pod that comes after its loss
// finds the dead mount still staged.
func TestSharedVolume(t *testing.T) {
	s := newScene(t)
	first := s.start(t, wire.OnLossKeep, volume)[0]
	second := s.volumeUser(t, "second", "n1").working(t)
	leases := leasesOf(t, first, second)
	if leases[0].ID != leases[1].ID {
		t.Fatalf("the pods have two leases: %+v", leases)
	}

	revoke(t, leases[0])
	for _, p := range []pod{first, second} {
		p.awaitEvent(t, "LeaseLost", leases[0].ID.String())
	}
	s.volumeUser(t, "third", "n1").working(t)
	first.cutOff(t)
	second.cutOff(t)
}

// TestNVMeKernel runs the tests that need nvmet, LVM or XFS, and no cluster.
func TestNVMeKernel(t *testing.T) {
	startTLSDaemon(t, "n1")
	kernelTests(t, "", "pkg/dataplane/nvmeof")
	kernelTests(t, "", "plugins/csi")
}
