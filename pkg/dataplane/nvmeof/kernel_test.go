//go:build lab

package nvmeof

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// These tests need nvmet and nvme-tcp. The e2e package runs them on a lab node.

func TestMain(m *testing.M) {
	if len(os.Args) != 2 || os.Args[1] != "helper" {
		m.Run()
	} else if err := RunHelper(os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

type rig struct {
	*Target
	volume wire.VolumeName
}

func newRig(t *testing.T, port uint16) rig {
	t.Helper()
	storage, volume := newStorage(t, 0), wire.VolumeName{Pool: "default", Name: "v"}
	_, err := storage.Create(t.Context(), volume, 16<<20)
	check.OK(t, err)
	t.Cleanup(func() {
		e := export{Binding: wire.NVMeBinding{Port: port}}
		check.OK(t, removeIfPresent(e.port("subsystems", anchorNQN)))
		check.OK(t, removeIfPresent(e.port()))
	})
	listen := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)
	return rig{NewTarget(TargetConfig{Provider: "test", Storage: storage, Listen: listen, Helper: []string{os.Args[0], "helper"}}), volume}
}

func (r rig) lease(t *testing.T) (lease.Lease, error) {
	t.Helper()
	l := lease.Lease{ID: wire.NewLeaseID(), Resource: r.volume.Resource()}
	var err error
	l.Intent, err = r.Prepare(t.Context(), l, wire.Params{})
	check.OK(t, err)
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		check.OK(t, Disconnect(ctx, subsystemNQN(l.ID)))
		check.OK(t, r.Teardown(ctx, l))
	})
	l.Binding, err = r.Bind(t.Context(), l, wire.Params{})
	return l, err
}

func (r rig) attach(t *testing.T) (lease.Lease, *os.File) {
	t.Helper()
	l, err := r.lease(t)
	check.OK(t, err)
	return l, open(t, l)
}

func open(t *testing.T, l lease.Lease) *os.File {
	t.Helper()
	path, err := Connect(t.Context(), *l.Binding.NVMe, time.Minute)
	check.OK(t, err)
	disk, err := os.OpenFile(path, os.O_RDWR|unix.O_SYNC, 0)
	check.OK(t, err)
	t.Cleanup(func() { disk.Close() })
	return disk
}

func TestKernelAdmitsOnlyTheHolder(t *testing.T) {
	l, err := newRig(t, 4501).lease(t)
	check.OK(t, err)
	for name, forge := range map[string]func(*wire.NVMeBinding){
		"another host":     func(b *wire.NVMeBinding) { id := wire.NewLeaseID(); b.HostNQN, b.HostID = hostNQN(id), id },
		"a wrong host key": func(b *wire.NVMeBinding) { b.HostKey[0]++ },
		"a false target":   func(b *wire.NVMeBinding) { b.ControllerKey[0]++ },
	} {
		forged := *l.Binding.NVMe
		forge(&forged)
		if disk, err := Connect(t.Context(), forged, time.Second); err == nil {
			t.Fatalf("with %s, got the disk %s", name, disk)
		}
	}
	open(t, l)
}

func TestKernelTeardownEndsWritesAndKeepsData(t *testing.T) {
	r := newRig(t, 4502)
	l, disk := r.attach(t)
	_, err := disk.WriteAt(bytes.Repeat([]byte{1}, blockSize), 0)
	check.OK(t, err)

	check.OK(t, r.Teardown(t.Context(), l))
	if _, err := disk.WriteAt(bytes.Repeat([]byte{2}, blockSize), 0); err == nil {
		t.Fatal("a write succeeded after the teardown")
	}
	if r.Recover(t.Context(), []lease.Lease{l})[l.ID] == nil {
		t.Fatal("Recover accepted a lease with no export")
	}

	_, next := r.attach(t)
	got := make([]byte, blockSize)
	_, err = next.ReadAt(got, 0)
	check.OK(t, err)
	check.Equal(t, got, bytes.Repeat([]byte{1}, blockSize))
}

func TestKernelRebuildsAnExportOfAnEarlierBoot(t *testing.T) {
	r := newRig(t, 4503)
	l, err := r.lease(t)
	check.OK(t, err)
	check.OK(t, r.Teardown(t.Context(), l)) // As the reboot would.

	l.EarlierBoot = true
	for range 2 { // A crash may make the daemon do it again.
		check.OK(t, r.Recover(t.Context(), []lease.Lease{l})[l.ID])
	}
	open(t, l)
}

func TestKernelLeavesAForeignPortAlone(t *testing.T) {
	r := newRig(t, 4504)
	foreign := export{Binding: wire.NVMeBinding{NQN: "nqn.2026-01.org.example:foreign", Port: 4504}}
	check.OK(t, ensure(foreign.subsystem()))
	check.OK(t, ensure(foreign.port(), attr{"addr_trtype", "tcp"}, attr{"addr_adrfam", "ipv4"}, attr{"addr_traddr", "127.0.0.1"}, attr{"addr_trsvcid", "4504"}))
	check.OK(t, ensureLink(foreign.subsystem(), foreign.port("subsystems")))
	t.Cleanup(func() {
		check.OK(t, os.Remove(foreign.port("subsystems", foreign.Binding.NQN)))
		check.OK(t, os.Remove(foreign.subsystem()))
	})

	_, err := r.lease(t)
	check.Says(t, err, "set nvme.port")
	linked, err := list(foreign.port("subsystems"))
	check.OK(t, err)
	check.Equal(t, linked, []string{foreign.Binding.NQN})
}
