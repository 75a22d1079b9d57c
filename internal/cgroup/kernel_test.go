//go:build lab

package cgroup_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A pod's devices are /dev/zero and /dev/full.
type pod struct {
	t   *testing.T
	dir string
}

func newCgroup(t *testing.T, parent string) string {
	t.Helper()
	dir, err := os.MkdirTemp(parent, "test-") //nolint:usetesting // It makes a cgroup.
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, os.RemoveAll(dir)) })
	return dir
}

func (p pod) access(node string, marks ...string) cgroup.Access {
	number, err := cgroup.DeviceAt(node)
	check.OK(p.t, err)
	a, err := cgroup.NewAccess(&wire.DeviceParams{Cgroup: p.dir, Marks: marks}, number)
	check.OK(p.t, err)
	return a
}

// container returns a command in a new cgroup of the pod, and a mount namespace of its own.
func (p pod) container(script string) *exec.Cmd {
	dir, err := os.Open(newCgroup(p.t, p.dir))
	check.OK(p.t, err)
	p.t.Cleanup(func() { dir.Close() })
	cmd := exec.CommandContext(p.t.Context(), "sh", "-ec", script)
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(dir.Fd()), Unshareflags: syscall.CLONE_NEWNS}
	return cmd
}

// start runs a script, and then sleeps. It returns whether the container is still there.
func (p pod) start(script string) (alive func() bool) {
	cmd := p.container(script + "; echo; exec sleep inf")
	ready, err := cmd.StdoutPipe()
	check.OK(p.t, err)
	check.OK(p.t, cmd.Start())
	p.t.Cleanup(func() { _ = cmd.Wait() })
	_, err = ready.Read(make([]byte, 1))
	check.OK(p.t, err)
	return func() bool {
		processes, err := p.access("/dev/zero").Processes()
		check.OK(p.t, err)
		return slices.Contains(processes, cmd.Process.Pid)
	}
}

func (p pod) opens(node string) bool { return p.container("exec 3<"+node).Run() == nil }

func TestKernelCutsOffOnlyTheUsersOfADevice(t *testing.T) {
	p, other := pod{t, newCgroup(t, "/sys/fs/cgroup")}, pod{t, newCgroup(t, "/sys/fs/cgroup")}
	mark := t.TempDir()
	zero, full := p.access("/dev/zero", filepath.Base(mark)), p.access("/dev/full")
	check.OK(t, zero.Allow())
	given, passed := p.start("mount --bind "+mark+" /mnt"), p.start("exec 3</dev/zero")
	sidecar, neighbour := p.start("exec 3</dev/full"), other.start("exec 3</dev/zero")

	check.OK(t, zero.CutOff(t.Context()))
	check.Equal(t, []bool{given(), passed(), sidecar(), neighbour()}, []bool{false, false, true, true})
	check.Equal(t, []bool{p.opens("/dev/zero"), p.opens("/dev/full"), other.opens("/dev/zero")}, []bool{false, true, true})

	check.OK(t, full.Deny())
	check.OK(t, zero.Allow())
	check.Equal(t, []bool{p.opens("/dev/zero"), p.opens("/dev/full")}, []bool{true, false})
}

func TestKernelHasNothingToCutOffInAPodThatIsGone(t *testing.T) {
	p := pod{t, newCgroup(t, "/sys/fs/cgroup")}
	a := p.access("/dev/zero")
	check.OK(t, os.Remove(p.dir))
	check.OK(t, a.CutOff(t.Context()))
	check.Is(t, a.Allow(), os.ErrNotExist)
	for _, dir := range []string{p.dir, "/sys/fs/cgroup", "/tmp", "relative"} {
		_, err := cgroup.NewAccess(&wire.DeviceParams{Cgroup: dir})
		check.Is(t, err, wire.Invalid)
	}
}
