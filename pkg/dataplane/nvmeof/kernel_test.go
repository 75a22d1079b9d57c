//go:build lab

package nvmeof

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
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
	params wire.NVMeParams
}

func newRig(t *testing.T, listen string) rig {
	t.Helper()
	storage, volume, address := newStorage(t, 0), wire.VolumeName{Pool: "default", Name: "v"}, netip.MustParseAddrPort(listen)
	_, err := storage.Create(t.Context(), volume, 16<<20)
	check.OK(t, err)
	t.Cleanup(func() {
		for next := range uint16(3) {
			e := export{Binding: wire.NVMeBinding{Port: address.Port() + next}}
			check.OK(t, removeIfPresent(e.port("subsystems", anchorNQN)))
			check.OK(t, removeIfPresent(e.port()))
		}
	})
	return rig{Target: NewTarget(TargetConfig{Provider: "test", Storage: storage, Listen: address, Helper: []string{os.Args[0], "helper"}}), volume: volume}
}

func shell(t *testing.T, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return string(bytes.TrimSpace(out))
}

func (r rig) lease(t *testing.T) (lease.Lease, error) {
	t.Helper()
	l := lease.Lease{ID: wire.NewLeaseID(), Resource: r.volume.Resource()}
	var err error
	l.Intent, err = r.Prepare(t.Context(), l, wire.Params{NVMe: &r.params})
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
	l, err := newRig(t, "127.0.0.1:4501").lease(t)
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
	for name, c := range map[string]struct {
		listen string
		params wire.NVMeParams
	}{
		"tcp":           {"127.0.0.1:4502", wire.NVMeParams{}},
		"tcp over IPv6": {"[::1]:4502", wire.NVMeParams{}},
		"tls":           {"127.0.0.1:4502", wire.NVMeParams{TLS: true}},
		"rdma":          {shell(t, "ip -4 -o address show eth0 | awk -F '[ /]+' '{print $4}'") + ":4502", wire.NVMeParams{Transport: wire.NVMeRDMA}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, c.listen)
			r.params = c.params
			teardownEndsWritesAndKeepsData(t, r)
		})
	}
}

func teardownEndsWritesAndKeepsData(t *testing.T, r rig) {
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
	r := newRig(t, "127.0.0.1:4503")
	l, err := r.lease(t)
	check.OK(t, err)
	check.OK(t, r.Teardown(t.Context(), l)) // As the reboot would.

	l.EarlierBoot = true
	for range 2 { // A crash may make the daemon do it again.
		check.OK(t, r.Recover(t.Context(), []lease.Lease{l})[l.ID])
	}
	open(t, l)
}

func TestKernelAcceptsNoHostUntilEveryExportIsBack(t *testing.T) {
	const listen = "127.0.0.1:4540"
	r := newRig(t, listen)
	leases := make([]lease.Lease, 12)
	for i := range leases {
		l := lease.Lease{ID: wire.NewLeaseID(), Resource: r.volume.Resource(), EarlierBoot: true}
		var err error
		l.Intent, err = r.Prepare(t.Context(), l, wire.Params{})
		check.OK(t, err)
		t.Cleanup(func() { check.OK(t, r.Teardown(context.WithoutCancel(t.Context()), l)) })
		leases[i] = l
	}
	go r.Recover(t.Context(), leases)
	for start := time.Now(); time.Since(start) < time.Minute; {
		if conn, err := net.Dial("tcp", listen); err == nil {
			defer conn.Close()
			break
		}
	}
	linked, err := list(configfs + "/ports/4540/subsystems")
	check.OK(t, err)
	check.Equal(t, len(linked), len(leases)+1)
}

func TestKernelRestoresAnExportWhenItsAddressComes(t *testing.T) {
	const add, remove = "ip address add 192.0.2.1/32 dev lo", "ip address del 192.0.2.1/32 dev lo"
	shell(t, add)
	t.Cleanup(func() { shell(t, remove) })
	r := newRig(t, "192.0.2.1:4505")
	kept, keptErr := r.lease(t)
	check.OK(t, errors.Join(keptErr, r.Teardown(t.Context(), kept)))
	ended, endedErr := r.lease(t)
	check.OK(t, errors.Join(endedErr, r.Teardown(t.Context(), ended)))
	check.OK(t, os.Remove(export{Binding: *kept.Binding.NVMe}.port("subsystems", anchorNQN)))
	shell(t, remove)

	kept.EarlierBoot, ended.EarlierBoot = true, true
	check.Equal(t, r.Recover(t.Context(), []lease.Lease{kept, ended}), nil)
	go r.Run(t.Context())
	_, err := r.Inventory()
	check.Says(t, err, "2 exports are not back", "cannot assign requested address")
	check.OK(t, r.Teardown(t.Context(), ended))

	shell(t, add)
	check.Eventually(t, "the target is ready", func() bool { _, err := r.Inventory(); return err == nil })
	open(t, kept)
	check.Equal(t, shell(t, "find "+configfs+" -name '*"+ended.ID.String()+"'"), "")
}

func TestKernelTLSPortTakesOnlyTheKey(t *testing.T) {
	r := newRig(t, "127.0.0.1:4506")
	r.params.TLS = true
	l, err := r.lease(t)
	check.OK(t, err)
	plain := *l.Binding.NVMe
	plain.TLSKey = nil
	_, err = Connect(t.Context(), plain, time.Second)
	check.Says(t, err, "connect over tcp")

	open(t, l)
	if key := shell(t, "cat "+controllers(plain.NQN)[0]+"/tls_key"); key == "" {
		t.Error("the controller has no TLS key")
	}
}

func TestKernelDisconnectSucceedsOnlyOnceTheControllerIsGone(t *testing.T) {
	l, _ := newRig(t, "127.0.0.1:4507").attach(t)
	nqn := l.Binding.NVMe.NQN
	attribute := controllers(nqn)[0] + "/delete_controller"
	shell(t, "mount --bind /dev/null "+attribute) // Writes now succeed, and do nothing.
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	err := Disconnect(ctx, nqn)
	shell(t, "umount "+attribute)
	check.Says(t, err, "is still there")
	check.Equal(t, Attached()[nqn], true)

	check.OK(t, Disconnect(t.Context(), nqn))
	check.Equal(t, Attached()[nqn], false)
}

func TestKernelLeavesAForeignPortAlone(t *testing.T) {
	r := newRig(t, "127.0.0.1:4504")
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
