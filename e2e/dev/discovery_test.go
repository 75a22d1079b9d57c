package dev

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

type announcement struct {
	Address   string
	Resources []struct{ ID, State string }
}

// reconfigure restarts the provider with another file.
func (n *node) reconfigure(format string, args ...any) {
	check.OK(n.t, os.WriteFile(n.dir+"/provider.yaml", fmt.Appendf(nil, format, args...), 0o600))
	kill(n.provider)
	n.startProvider()
	n.awaitAgent()
}

func TestAProviderIsFoundByMulticast(t *testing.T) {
	n := newNode(t)
	group, p := fmt.Sprintf("239.70.66.1:%d", 7500+n.id), n.newPod("operator")
	n.reconfigure("discovery: {listen: %q, interface: far}", group)
	check.OK(t, n.add(p, ""))
	p.with(t, "net1", func(link netlink.Link) error {
		return netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: &net.IPNet{IP: net.IPv4(239, 0, 0, 0), Mask: net.CIDRMask(8, 32)}})
	})

	for flag, stream := range map[string]bool{"--solicit": false, "--listen": true} {
		cmd := exec.CommandContext(t.Context(), bin+"/fabricctl", "--state-dir", n.dir, "provider", "discover", flag, group, "-o", "json")
		cmd.Stderr = t.Output()
		out, err := cmd.StdoutPipe()
		check.OK(t, errors.Join(err, p.do(cmd.Start)))
		var heard []announcement
		check.OK(t, json.NewDecoder(out).Decode(&heard))
		check.Equal(t, heard[0].Address, n.listen)
		if stream {
			check.OK(t, cmd.Process.Signal(unix.SIGINT))
		}
		check.OK(t, cmd.Wait())
	}
}

func TestExportedCredentialsRevokeWithNoServer(t *testing.T) {
	n := newNode(t)
	beacon, p := fmt.Sprintf("127.0.%d.1:7410", n.id), n.newPod("pod")
	n.reconfigure("discovery: {listen: %s}", beacon)
	credentials, err := n.fabricctl("credentials")
	check.OK(t, errors.Join(err, n.add(p, ""), os.WriteFile(n.dir+"/admin.pem", []byte(strings.ReplaceAll(credentials, "\n", "\r\n")), 0o600)))

	_, err = run(t, "fabricctl", "provider", "discover", "--solicit", beacon, "--trusted-fabric")
	check.Says(t, err, "no provider answered")
	_, err = run(t, "fabricctl", "--credentials", n.dir+"/admin.pem", "--solicit", beacon, "lease", "revoke", n.leases()[0].ID)
	check.OK(t, err)
	check.Is(t, p.ping(), unix.ENETUNREACH)
}

func TestTheFiveInvariantsHoldWithEveryRelaxation(t *testing.T) {
	n := newNode(t)
	beacon := fmt.Sprintf("127.0.%d.1:7410", n.id)
	n.reconfigure("{discovery: {listen: %s}, signed_announce_required: false, signed_solicit_required: false, tls_required: false}", beacon)
	revoked, expired := n.newPod("revoked"), n.newPod("expired")
	check.OK(t, n.add(revoked, ""))
	l := n.leases()[0]

	// Identity: nobody leases without a certificate.
	trust, err := identity.ReadTrust(n.dir + "/ca.crt")
	check.OK(t, err)
	anonymous := control.NewAnonymousClient(trust)
	defer anonymous.Close()
	_, err = control.Call(t.Context(), anonymous, control.ProviderPeer(wire.Provider{Name: l.Holder, Address: n.listen}), wire.LeaseAlloc, wire.AllocRequest{})
	check.Is(t, err, wire.Forbidden)

	// Revocation.
	check.OK(t, errors.Join(revoked.ping(), n.revoke(l)))
	check.Is(t, revoked.ping(), unix.ENETUNREACH)

	// Expiry.
	check.OK(t, n.add(expired, `"leaseTTL": "3s",`))
	check.Eventually(t, "it is renewed", func() bool { out, _ := n.fabricctl("audit"); return strings.Contains(out, "renew") })
	check.OK(t, n.agent.Process.Signal(unix.SIGSTOP))
	check.Eventually(t, "the lease has expired", func() bool { return len(n.leases()) == 0 })
	check.Is(t, expired.ping(), unix.ENETUNREACH)
	check.OK(t, n.agent.Process.Signal(unix.SIGCONT))

	// Fencing, which a stranger now sees.
	n.addOutOfReach()
	check.Says(t, n.revoke(n.leases()[0]), "FENCED")
	check.Says(t, n.add(n.newPod("next"), ""), "fenced")
	out, err := run(t, "fabricctl", "provider", "discover", "--solicit", beacon, "--trusted-fabric")
	check.OK(t, err)
	check.Says(t, errors.New(out), "macvlan/uplink")

	// Audit.
	check.Equal(t, n.events(), "bind revoke teardown bind expire teardown bind revoke fence")
}
