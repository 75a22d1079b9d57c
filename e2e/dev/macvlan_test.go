package dev

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
)

func TestAddCheckDel(t *testing.T) {
	n := newNode(t)
	p, keys := n.newPod("pod"), `"mtu": 1400, "mac": "02:00:00:00:00:AB",`
	check.OK(t, n.add(p, keys))
	check.OK(t, p.ping())
	check.OK(t, n.cni.CheckNetworkList(t.Context(), n.network(keys), p.RuntimeConf))
	l := n.leases()[0]
	check.Equal(t, []any{l.Type, l.Resource, l.State, l.ExpiresAt.After(time.Now())}, []any{"NET", "macvlan/uplink", "ACTIVE", true})

	check.Says(t, n.add(p, keys), "already has net1")
	check.OK(t, p.do(func() error {
		link, err := netlink.LinkByName("net1")
		if err != nil {
			return err
		}
		if got := fmt.Sprint(link.Attrs().MTU, link.Attrs().HardwareAddr); got != "1400 02:00:00:00:00:ab" {
			return fmt.Errorf("net1 has %s", got)
		}
		addresses, err := netlink.AddrList(link, netlink.FAMILY_V4)
		return errors.Join(err, netlink.AddrDel(link, &addresses[0]))
	}))
	check.Says(t, n.cni.CheckNetworkList(t.Context(), n.network(keys), p.RuntimeConf), "lost its address")

	for range 2 {
		check.OK(t, n.del(p, `"typo": 1,`))
	}
	out, err := n.fabricctl("lease", "list", "-o", "json")
	check.OK(t, err)
	check.Equal(t, []any{out, n.events(), n.addressesInUse()}, []any{"[]\n", "bind free teardown", 0})
}

func TestRevocationFindsARenamedLinkAndBarsThePod(t *testing.T) {
	n := newNode(t)
	p, neighbour := n.newPod("pod"), n.newPod("neighbour")
	check.OK(t, errors.Join(n.add(p, ""), n.add(neighbour, "")))
	check.OK(t, p.do(func() error {
		link := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index("net1")}}
		return errors.Join(netlink.LinkSetDown(link), netlink.LinkSetName(link, "hidden"), netlink.LinkSetAlias(link, "x"), netlink.LinkSetUp(link))
	}))
	check.OK(t, p.ping())

	id := n.leases()[0].ID
	_, err := n.fabricctl("lease", "revoke", strings.ToUpper(id[:8]))
	check.OK(t, err)
	check.Is(t, p.ping(), unix.ENETUNREACH)
	check.OK(t, neighbour.ping())
	check.Equal(t, query[struct{ State, Reason string }](n, "lease", "show", id), struct{ State, Reason string }{"ENDED", "revoked"})

	check.OK(t, n.del(p, ""))
	kill(n.provider)
	n.startProvider()
	check.Says(t, n.add(p, ""), "barred")
}

func TestKillingEitherDaemonDisturbsNothing(t *testing.T) {
	n := newNode(t)
	p := n.newPod("pod")
	check.OK(t, n.add(p, `"leaseTTL": "15s",`))
	granted := n.leases()[0]

	kill(n.provider)
	kill(n.agent)
	check.OK(t, p.ping())
	refusal, _ := errors.AsType[*types.Error](n.add(n.newPod("other"), ""))
	check.Equal(t, refusal.Code, types.ErrTryAgainLater)

	n.startProvider()
	n.startAgent()
	check.Eventually(t, "the lease is renewed", func() bool { return n.leases()[0].ExpiresAt.After(granted.ExpiresAt) })
	check.OK(t, p.ping())
	check.Equal(t, n.events(), "bind")
}

func TestALeaseExpiresUnderAFrozenAgentAndMayBeTakenAgain(t *testing.T) {
	n := newNode(t)
	p := n.newPod("pod")
	check.OK(t, n.add(p, `"leaseTTL": "3s",`))
	check.OK(t, n.agent.Process.Signal(unix.SIGSTOP))
	check.Eventually(t, "the lease has expired", func() bool { return n.events() == "bind expire teardown" })
	check.Is(t, p.ping(), unix.ENETUNREACH)

	check.OK(t, n.agent.Process.Signal(unix.SIGCONT))
	check.OK(t, errors.Join(n.del(p, ""), n.add(p, ""), p.ping()))
}

func TestANamespaceThatLostItsPathIsStillCutOff(t *testing.T) {
	n := newNode(t)
	p, inside := n.newPod("pod"), exec.CommandContext(t.Context(), "sleep", "1000")
	check.OK(t, errors.Join(n.add(p, ""), p.do(inside.Start)))
	defer kill(inside)
	p.vanish()
	p = pod{&libcni.RuntimeConf{NetNS: fmt.Sprintf("/proc/%d/ns/net", inside.Process.Pid)}}
	check.OK(t, p.ping())

	_, err := n.fabricctl("lease", "revoke", n.leases()[0].ID)
	check.OK(t, err)
	check.Is(t, p.ping(), unix.ENETUNREACH)
}

func TestLeasesWithNoDelAreReclaimed(t *testing.T) {
	n := newNode(t)
	vanished, forgotten, kept := n.newPod("vanished"), n.newPod("forgotten"), n.newPod("kept")
	check.OK(t, errors.Join(n.add(vanished, ""), n.add(forgotten, ""), n.add(kept, "")))
	vanished.vanish()
	check.Eventually(t, "one lease and its address are reclaimed", func() bool { return len(n.leases()) == 2 && n.addressesInUse() == 2 })

	check.OK(t, os.RemoveAll(n.dir+"/results")) // Or libcni would send the DEL itself.
	valid := &libcni.GCArgs{ValidAttachments: []types.GCAttachment{{ContainerID: kept.ContainerID, IfName: kept.IfName}}}
	check.OK(t, n.cni.GCNetworkList(t.Context(), n.network(""), valid))
	check.Is(t, forgotten.ping(), unix.ENETUNREACH)
	check.OK(t, kept.ping())
	check.Equal(t, n.addressesInUse(), 1)
}

func TestAFailedAddLeavesNothing(t *testing.T) {
	n := newNode(t)
	p := n.newPod("pod")
	check.Says(t, n.add(p, `"mtu": 9000,`), "mtu")
	check.Says(t, n.add(pod{&libcni.RuntimeConf{ContainerID: "host", NetNS: fmt.Sprintf("/proc/%d/ns/net", os.Getpid()), IfName: "net1"}}, ""), "host's network namespace")
	check.OK(t, os.WriteFile(n.dir+"/test", nil, 0o600)) // Where IPAM wants a directory.
	check.Says(t, n.add(p, ""), "ipam")

	check.Equal(t, n.leases(), nil)
	check.Equal(t, p.links(t), nil)
}
