//go:build e2e

package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

// rejoin brings a crashed node back, with its daemons.
func rejoin(t *testing.T, node string) {
	t.Helper()
	must(t, "", "join", node)
	eventually(t, node+" runs its daemons", func() error {
		_, err := lab("", "ssh", node, "pidof fabricbiosd && pidof fabricbios-agent")
		return err
	})
	awaitReady(t, node, "True")
}

func TestProviderReboot(t *testing.T) {
	slow(t)
	s := newScene(t)
	lasting := []claim{
		s.claim(t, "file", s.class(t, "file", parameters{"pool": "xfs"}), "32Mi"),
		s.claim(t, "thin", s.class(t, "thin", parameters{"pool": "thin"}), "32Mi", rawBlock),
	}
	patient, hasty := s.run(t, "patient", writer(lasting...)), s.run(t, "hasty", writer(s.claim(t, "brief", "fabricbios-keep", "32Mi")))
	sums, leases, brief := patient.working(t).fill(t, lasting...), patient.leases(t), leasesOf(t, hasty.working(t))[0]
	const identity = "cat /sys/class/nvme/*/serial /sys/block/nvme*/uuid | sort -u"
	before := strings.Fields(on(t, "n1", identity))

	must(t, "", "crash", "n2")
	time.Sleep(ttl + grace)
	hasty.cutOff(t)
	rejoin(t, "n2")

	awaitRenewals(t, leases)
	check.Equal(t, patient.working(t).sums(t, lasting...), sums)
	check.Equal(t, patient.leases(t), leases)
	after := strings.Fields(on(t, "n1", identity))
	check.Equal(t, []int{len(after), len(slices.DeleteFunc(before, func(id string) bool { return !slices.Contains(after, id) }))}, []int{4, 4})

	// The kernel logs each namespace that is enabled, however briefly.
	enabled := on(t, "n2", "dmesg | grep 'adding nsid'")
	check.Equal(t, []bool{strings.Contains(enabled, leases[0].ID.String()), strings.Contains(enabled, brief.ID.String())}, []bool{true, false})
	storiesOf(t, brief)[0].want(t, audit.Bind, audit.Expire, audit.Teardown)
}

func TestLostVolumes(t *testing.T) {
	slow(t)
	s := newScene(t)
	class := s.class(t, "keep", parameters{"pool": "thin", "leaseTTL": ttl.String(), "onLoss": "keep", fsType: "xfs"})
	claims := []claim{s.claim(t, "xfs", class, "300Mi"), s.claim(t, "raw", class, "32Mi", rawBlock)}
	p := s.run(t, "first", writer(claims...)).working(t)
	sums := p.fill(t, claims...)
	replace := func(t *testing.T, name string) {
		t.Helper()
		p = s.run(t, name, writer(claims...)).working(t)
		check.Equal(t, p.sums(t, claims...), sums)
	}

	step(t, "a replacement gets working disks, which the old pod cannot reach", func(t *testing.T) {
		old := p
		revoke(t, old.leases(t)...)
		old.cutOff(t)
		replace(t, "second")
		old.cutOff(t)
		old.delete(t)
	})

	step(t, "a connection that the kernel gives up ends its lease", func(t *testing.T) {
		unblock := block(t, "tcp dport 4420 reject with tcp reset")
		p.awaitEvent(t, "LeaseLost", wire.ReasonExpired.String())
		p.cutOff(t)
		awaitNoLeases(t)
		unblock()
		p.delete(t)
		replace(t, "third")
	})

	step(t, "with the provider out of reach, I/O fails and unstaging completes", func(t *testing.T) {
		unblock := block(t, "ip daddr 10.77.0.12 drop")
		p.cutOff(t)
		p.delete(t)
		awaitDetached(t)
		unblock()
		replace(t, "fourth")
	})
}

func awaitDetached(t *testing.T) {
	t.Helper()
	eventually(t, "n1 has no volume left", func() error {
		_, err := lab("", "ssh", "n1", "! { ls /sys/class/nvme; grep kubernetes.io.csi /proc/mounts; } | grep . >&2")
		return err
	})
}
