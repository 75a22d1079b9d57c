// Package dev tests the real binaries in --dev mode, with macvlans on this
// machine's own kernel. It needs no root where user namespaces are allowed.
package dev

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
)

const binVariable = "FABRICBIOS_TEST_BIN"

var (
	bin = os.Getenv(binVariable)
	// whyNot is set if the tests cannot have namespaces of their own.
	whyNot error
)

func init() { runtime.LockOSThread() }

// TestMain builds the binaries, and runs the tests again in new namespaces, so
// that they cannot touch the machine's network or mounts.
func TestMain(m *testing.M) {
	if bin != "" {
		whyNot = layOutNetwork()
		os.Exit(m.Run())
	}
	code, err := runIsolated()
	if err != nil {
		whyNot, code = err, m.Run()
	}
	os.Exit(code)
}

func runIsolated() (code int, _ error) {
	dir, err := os.MkdirTemp("", "fabricbios")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	build := exec.Command("go", "build", "-trimpath", "-o", dir+"/", "../../cmd/...",
		"github.com/containernetworking/plugins/plugins/ipam/host-local", "github.com/containernetworking/plugins/plugins/ipam/static")
	build.Stderr = os.Stderr
	if err := errors.Join(build.Run(), os.Rename(dir+"/fabricbios-cni", dir+"/fabricbios")); err != nil {
		fmt.Fprintln(os.Stderr, "build the binaries:", err)
		return 1, nil
	}
	tests := exec.Command(os.Args[0], os.Args[1:]...)
	tests.Env, tests.Stdout, tests.Stderr = append(os.Environ(), binVariable+"="+dir), os.Stdout, os.Stderr
	tests.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNET | unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}, GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	if err := tests.Start(); err != nil {
		return 0, err
	}
	_ = tests.Wait() // The exit code says it all.
	return tests.ProcessState.ExitCode(), nil
}

const echoAddress = "10.99.0.1:7"

// layOutNetwork makes the link "uplink", which has the default route and whose far end echoes UDP.
func layOutNetwork() error {
	err := netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "uplink"}, PeerName: "far"})
	for _, name := range []string{"lo", "uplink", "far"} {
		err = errors.Join(err, netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}))
	}
	far := &netlink.Addr{IPNet: &net.IPNet{IP: net.IPv4(10, 99, 0, 1), Mask: net.CIDRMask(24, 32)}}
	err = errors.Join(err, netlink.AddrAdd(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "far"}}, far),
		netlink.RouteAdd(&netlink.Route{LinkIndex: index("uplink"), Dst: &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}}),
		// A kernel without macvlan fails here, and the tests are skipped.
		netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{Name: "probe", ParentIndex: index("uplink")}}))
	if err != nil {
		return err
	}
	echo, err := net.ListenPacket("udp", echoAddress)
	go func() {
		for buffer := make([]byte, 64); err == nil; {
			if n, from, err := echo.ReadFrom(buffer); err == nil {
				_, _ = echo.WriteTo(buffer[:n], from)
			}
		}
	}()
	return err
}

func index(name string) int {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return 0
	}
	return link.Attrs().Index
}

// A node is a provider and an agent on one state directory.
type node struct {
	t               *testing.T
	dir, listen     string
	provider, agent *exec.Cmd
	cni             *libcni.CNIConfig
	id              int32
}

var nodes atomic.Int32

func newNode(t *testing.T) *node {
	t.Helper()
	if whyNot != nil {
		check.Skip(t, fmt.Sprint("needs user namespaces and macvlan: ", whyNot))
	}
	t.Parallel()
	dir, err := os.MkdirTemp("", "node") //nolint:usetesting // A test's own directory has too long a name for a socket.
	check.OK(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	n := &node{t: t, dir: dir, listen: "127.0.0.1:0", id: nodes.Add(1), cni: libcni.NewCNIConfigWithCacheDir([]string{bin}, dir, nil)}
	check.OK(t, os.WriteFile(dir+"/provider.yaml", []byte("links: [{name: uplink, mbps: 100}]"), 0o600))
	n.startAgent() // First, to show that it waits.
	n.startProvider()
	var endpoint struct{ Address string }
	data, err := os.ReadFile(filepath.Join(dir, "endpoint.json"))
	check.OK(t, errors.Join(err, json.Unmarshal(data, &endpoint)))
	n.listen = endpoint.Address
	n.awaitAgent()
	return n
}

func (n *node) start(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(n.t.Context(), filepath.Join(bin, program), append(args, "--dev", "--state-dir", n.dir)...)
	cmd.Stderr = n.t.Output()
	check.OK(n.t, cmd.Start())
	n.t.Cleanup(func() { kill(cmd) })
	return cmd
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill() // It may have been killed already.
	_ = cmd.Wait()
}

func (n *node) startProvider() {
	n.provider = n.start("fabricbiosd", "--listen", n.listen, "--config", n.dir+"/provider.yaml", "--metrics-listen", n.metricsAddress(1))
	check.Eventually(n.t, "the provider answers", func() bool { _, err := n.fabricctl("lease", "list"); return err == nil })
}

func (n *node) startAgent() {
	n.agent = n.start("fabricbios-agent", "--metrics-listen", n.metricsAddress(2))
}

func (n *node) awaitAgent() {
	check.Eventually(n.t, "the agent answers", func() bool { return n.cni.GetStatusNetworkList(n.t.Context(), n.network("")) == nil })
}

func run(t *testing.T, program string, args ...string) (string, error) {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), filepath.Join(bin, program), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, &stderr)
	}
	return string(out), err
}

func (n *node) fabricctl(args ...string) (string, error) {
	return run(n.t, "fabricctl", append(args, "--state-dir", n.dir)...)
}

type lease struct {
	ID, Type, Resource, Holder, State string
	ExpiresAt                         time.Time
}

func query[T any](n *node, args ...string) (value T) {
	out, err := n.fabricctl(append(args, "-o", "json")...)
	check.OK(n.t, errors.Join(err, json.Unmarshal([]byte(out), &value)))
	return value
}

func (n *node) leases() []lease { return query[[]lease](n, "lease", "list") }

// events returns the audit log's events other than renewals.
func (n *node) events() string {
	var events []string
	for _, record := range query[[]struct{ Event string }](n, "audit") {
		if record.Event != "renew" {
			events = append(events, record.Event)
		}
	}
	return strings.Join(events, " ")
}

// network returns a macvlan network with some more keys. Parallel tests share a
// link, so each node has its own ten addresses.
func (n *node) network(keys string) *libcni.NetworkConfigList {
	list, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion": "1.1.0", "name": "test", "plugins": [{
		"type": "fabricbios", "master": "uplink", "agentSocket": %q, %s
		"ipam": {"type": "host-local", "dataDir": %q, "subnet": "10.99.0.0/24", "rangeStart": "10.99.0.%[4]d0", "rangeEnd": "10.99.0.%[4]d9"}}]}`,
		filepath.Join(n.dir, "agent.sock"), keys, n.dir, n.id%24+1))
	check.OK(n.t, err)
	return list
}

// A pod is a network namespace.
type pod struct{ *libcni.RuntimeConf }

func (n *node) newPod(name string) pod {
	path, made := filepath.Join(n.dir, name), make(chan error)
	check.OK(n.t, os.WriteFile(path, nil, 0o600))
	go func() {
		runtime.LockOSThread() // For good, so that the thread ends with the goroutine.
		made <- errors.Join(unix.Unshare(unix.CLONE_NEWNET), unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""))
	}()
	check.OK(n.t, <-made)
	p := pod{&libcni.RuntimeConf{ContainerID: name, NetNS: path, IfName: "net1"}}
	n.t.Cleanup(p.vanish)
	return p
}

func (p pod) vanish() { _ = unix.Unmount(p.NetNS, unix.MNT_DETACH) }

func (p pod) do(fn func() error) error {
	return ns.WithNetNSPath(p.NetNS, func(ns.NetNS) error { return fn() })
}

// ping sends a datagram to the far end of the uplink, and waits for its echo.
func (p pod) ping() error {
	return p.do(func() error {
		conn, err := net.Dial("udp", echoAddress)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Write([]byte("ping"))
		if err = errors.Join(err, conn.SetDeadline(time.Now().Add(20*time.Second))); err == nil {
			_, err = conn.Read(make([]byte, 64))
		}
		return err
	})
}

func (n *node) add(p pod, keys string) error {
	_, err := n.cni.AddNetworkList(n.t.Context(), n.network(keys), p.RuntimeConf)
	return err
}

func (n *node) del(p pod, keys string) error {
	return n.cni.DelNetworkList(n.t.Context(), n.network(keys), p.RuntimeConf)
}

func (n *node) addressesInUse() int {
	addresses, _ := filepath.Glob(filepath.Join(n.dir, "test", "10.*"))
	return len(addresses)
}
