package compute_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/compute"
)

func rocm(t *testing.T, flags ...string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	gcc := exec.CommandContext(t.Context(), "gcc", append(flags, "-O2", "-shared", "-fPIC", "-o", filepath.Join(dir, "libamdhip64.so"), "testdata/hip.c")...)
	if out, err := gcc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	check.OK(t, os.Symlink("libamdhip64.so", filepath.Join(dir, "libhiprtc.so")))
	return dir
}

func verify(dir, address string) error {
	gpu, err := compute.OpenHIP(dir, address)
	if err != nil {
		return err
	}
	w, err := gpu.NewWorkload()
	if err != nil {
		return err
	}
	return w.Verify()
}

// The lab runs the same workload through its double of CUDA.
func TestTheWorkloadPassesOnlyOnASoundGPU(t *testing.T) {
	sound := rocm(t)
	check.OK(t, verify(sound, "0000:03:00.0"))
	check.Says(t, verify(sound, "0000:04:00.0"), "find GPU 0000:04:00.0", "hipErrorInvalidDevice")
	check.Says(t, verify(rocm(t, "-DWRONG"), "0000:03:00.0"), "for word 1000")
	check.Says(t, verify(t.TempDir(), "0000:03:00.0"), "libamdhip64.so")
}
