//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

const countTraces = "dmesg | grep -c 'Call Trace' || true"

// makeCXLRegion prepares n1's 256 MiB as the manual says. A slice has 32 MiB.
func makeCXLRegion(t *testing.T) {
	t.Helper()
	script, err := os.ReadFile("programs/cxl-region.sh")
	check.OK(t, err)
	must(t, string(script), "ssh", "n1", "sh")
	awaitAllocatable(t, "cxl", 8)
}

func TestCXL(t *testing.T) {
	s := newScene(t)
	makeCXLRegion(t)
	traces := on(t, "n1", countTraces)
	user := spec(container("cxl", units{"cxl": 1}, "cxl-example; exec busybox sleep inf"))
	first := s.run(t, "first", user).began(t, "found zeros in 32 MiB")
	second := s.run(t, "second", user).began(t, "found zeros in 32 MiB")
	leases := leasesOf(t, first, second)
	slice := first.bindings(t, agentapi.CXLDirsVariable)[0].CXL

	step(t, "the binding names the port, the decoder and the range", func(t *testing.T) {
		decoder := on(t, "n1", "cd /sys/bus/cxl/devices; cat "+slice.Targets[0].Port+"/"+slice.Targets[0].Decoder+"/region")
		check.Equal(t, []string{slice.Region, decoder}, []string{"region0", "region0"})
		other := second.bindings(t, agentapi.CXLDirsVariable)[0].CXL
		check.Equal(t, []uint64{slice.Length, other.Start}, []uint64{32 << 20, slice.Start + 32<<20})
	})

	step(t, "revocation unmaps the slice from the running process", func(t *testing.T) {
		first.working(t)
		revoke(t, leases[0])
		if first.cutOff(t); !strings.Contains(strings.Join(first.awaitMore(t, 0, "FAILED"), "\n"), "SIGBUS") {
			t.Error("it got no SIGBUS")
		}
		storiesOf(t, leases[0])[0].want(t, audit.Bind, audit.Revoke, audit.Teardown)
		first.awaitEvent(t, "LeaseLost", wire.ReasonRevoked.String())
		second.working(t)
	})

	step(t, "the old holder cannot open the device that gets its number", func(t *testing.T) {
		first.exec(t, "busybox killall cxl-example") // The kernel keeps a number while it is open.
		third := s.run(t, "third", user).working(t)
		number := "busybox stat -c %t:%T /dev/dax*"
		check.Equal(t, third.exec(t, number), first.exec(t, number))
		check.Equal(t, first.exec(t, "! cxl-example 2>&1"), "cxl-example: map "+slice.Path+": Operation not permitted")
	})

	step(t, "the next holder reads zeros", func(t *testing.T) {
		first.delete(t)
		next := s.run(t, "next", user).began(t, "found zeros in 32 MiB")
		check.Equal(t, next.bindings(t, agentapi.CXLDirsVariable)[0].CXL.Start, slice.Start)
	})

	step(t, "a container that has pinned its slice is ended before the slice is", func(t *testing.T) {
		pinner := s.run(t, "pinner", spec(container("cxl", units{"cxl": 1, "rdma-nic": 1}, "pin /dev/dax* && exec busybox sleep inf"))).working(t)
		revoke(t, leasesOf(t, pinner)...)
		on(t, "n1", "! pidof pin")
		pinner.awaitKilled(t, "cxl")
		check.Equal(t, on(t, "n1", countTraces), traces)
	})

	step(t, "a slice outlasts a restart of its container", func(t *testing.T) {
		second.crash(t, "cxl")
		check.Equal(t, leasesOf(t, second.began(t, "found data")), leases[1:])
	})
}

func TestStuckCXLHolder(t *testing.T) {
	slow(t)
	s := newScene(t)
	makeCXLRegion(t)
	thaw := freezeFilesystem(t)
	stuck := spec(container("cxl", units{"cxl": 1}, "busybox touch "+frozen+"/file & exec cxl-example"))
	// This one loses its slice before it gets stuck, so the provider has nothing left to hold.
	late := spec(container("cxl", units{"cxl": 1}, "cxl-example & until [ -e /tmp/go ]; do busybox sleep 1; done; busybox touch "+frozen+"/file"))
	holder, survivor := s.run(t, "holder", stuck).working(t), s.run(t, "survivor", late).working(t)
	leases := leasesOf(t, holder, survivor)

	step(t, "a holder that can be neither frozen nor killed fences its slice", func(t *testing.T) {
		_, err := fabricctl("lease", "revoke", leases[0].ID.String())
		check.Says(t, err, "FENCED: access may NOT be cut off")
		if why := awaitOffer(t, leases[0].Resource, "FENCED").Reason; !strings.Contains(why, "may be pinned") {
			t.Errorf("the reason for the fence is %q", why)
		}
		awaitAllocatable(t, "cxl", 7)
		check.Says(t, remediate(leases[0].Resource), "stays fenced", "does not end")
	})

	var heir pod
	step(t, "a slice waits for the containers that outlive its lease", func(t *testing.T) {
		revoke(t, leases[1])
		survivor.exec(t, "echo >/tmp/go; until busybox grep -s '^State:.D' /proc/[0-9]*/status; do busybox sleep 1; done")
		survivor.delete(t, "--force", "--grace-period=0")
		holder.delete(t, "--force", "--grace-period=0") // So that the heir fits, and needs every slice that is not fenced.
		heir = s.run(t, "heir", spec(container("cxl", units{"cxl": 7}, "exec cxl-example")))
		heir.awaitEvent(t, "Failed", "have not ended")
	})

	step(t, "remediation frees the slice", func(t *testing.T) {
		thaw()
		check.OK(t, remediate(leases[0].Resource))
		awaitAllocatable(t, "cxl", 8)
		heir.began(t, "found zeros")
	})
}
