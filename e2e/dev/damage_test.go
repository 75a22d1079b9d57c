package dev

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
)

func TestAProviderThatHasLostItsStoreEndsWhatItHadGranted(t *testing.T) {
	for name, damage := range map[string]func(string) error{
		"missing":   os.Remove,
		"empty":     func(path string) error { return os.Truncate(path, 0) },
		"truncated": func(path string) error { return os.Truncate(path, 4*4096) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			p := n.newPod("pod")
			check.OK(t, n.add(p, ""))
			kill(n.provider)
			check.OK(t, errors.Join(damage(n.dir+"/leases.db"), p.ping()))
			n.startProvider()
			check.Eventually(t, "it says what it did", func() bool { return n.events() == "bind abort teardown" })
			check.Is(t, p.ping(), unix.ENETUNREACH)
			kept, _ := filepath.Glob(n.dir + "/leases.db.damaged-*")
			check.Equal(t, len(kept) == 1, name == "truncated")
			check.OK(t, errors.Join(n.del(p, ""), n.add(p, ""), p.ping()))
		})
	}
}

func TestAnAgentThatHasLostItsStoreStartsAndItsLeasesExpire(t *testing.T) {
	n := newNode(t)
	p := n.newPod("pod")
	check.OK(t, n.add(p, `"leaseTTL": "3s",`))
	kill(n.agent)
	check.OK(t, os.Truncate(n.dir+"/holdings.db", 100))
	n.startAgent()
	n.awaitAgent()
	p.awaitCutOff(t)
	check.OK(t, errors.Join(n.del(p, ""), n.add(p, ""), p.ping()))
}

// onSmallDisk moves the node's state to a filesystem of its own.
func (n *node) onSmallDisk() {
	kill(n.agent)
	kill(n.provider)
	check.OK(n.t, unix.Mount("tmpfs", n.dir, "tmpfs", 0, "size=2m"))
	n.t.Cleanup(func() { _ = unix.Unmount(n.dir, unix.MNT_DETACH) })
	check.OK(n.t, os.WriteFile(n.dir+"/provider.yaml", nil, 0o600))
	n.startProvider()
	n.startAgent()
	n.awaitAgent()
}

func TestAFullDiskRefusesGrantsAndStopsNoCutOff(t *testing.T) {
	n := newNode(t)
	n.onSmallDisk()
	revoked, kept, late := n.newPod("revoked"), n.newPod("kept"), n.newPod("late")
	check.OK(t, errors.Join(n.add(revoked, ""), n.add(kept, "")))
	l := n.leases()[0]
	check.Is(t, os.WriteFile(n.dir+"/filler", make([]byte, 2<<20), 0o600), unix.ENOSPC)

	check.Says(t, n.add(late, ""), "no space left")
	check.Equal(t, late.links(t), nil)
	_, _ = n.fabricctl("lease", "revoke", l.ID, "--timeout", "3s") // It is confirmed only if the files have room in them.
	revoked.awaitCutOff(t)
	check.OK(t, kept.ping())

	check.OK(t, os.Remove(n.dir+"/filler"))
	check.OK(t, errors.Join(n.revoke(l), n.add(late, ""), late.ping(), kept.ping()))
}

func TestAProviderDoesNotStartOnAReadOnlyDiskAndTheReaperEndsItsLeases(t *testing.T) {
	n := newNode(t)
	n.onSmallDisk()
	p := n.newPod("pod")
	check.OK(t, n.add(p, `"leaseTTL": "3s",`))
	kill(n.agent)
	kill(n.provider)
	check.OK(t, unix.Mount("", n.dir, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))

	_, err := run(t, "fabricbiosd", "--dev", "--state-dir", n.dir, "--listen", "127.0.0.1:0")
	check.Says(t, err, "read-only file system")
	check.OK(t, p.ping())
	n.startReaper()
	p.awaitCutOff(t)
}

func TestAnEndlessCNIConfigIsRefused(t *testing.T) {
	newNode(t)
	endless, err := os.Open("/dev/zero")
	check.OK(t, err)
	defer endless.Close()
	plugin := exec.CommandContext(t.Context(), filepath.Join(bin, "fabricbios"))
	plugin.Stdin, plugin.Env = endless, strings.Fields("CNI_COMMAND=ADD CNI_CONTAINERID=c CNI_NETNS=/none CNI_IFNAME=net1 CNI_PATH=/none")
	out, err := plugin.Output()
	check.Says(t, errors.Join(err, errors.New(string(out))), "exit status 1", `"code": 7`, "over 1048576 bytes")
}
