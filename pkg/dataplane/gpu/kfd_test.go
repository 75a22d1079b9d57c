package gpu

import (
	"os"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

const mi210 = "AMD-0000-03-00.0"

func newAMD(t *testing.T, cfg Config) (_ *Transport, root string) {
	t.Helper()
	const kfd = "sys/class/kfd/kfd/"
	root = check.Tree(t, map[string]string{
		"dev/kfd": "-> /dev/null", "dev/dri/renderD128": "-> /dev/zero",

		"sys/bus/pci/devices/0000:03:00.0/drm/card1/dev": "", "sys/kernel/debug/dri/1/amdgpu_gpu_recover": "0",

		kfd + "topology/nodes/0/properties":             "cpu_cores_count 64\nsimd_count 0\n",
		kfd + "topology/nodes/1/gpu_id":                 "4242\n",
		kfd + "topology/nodes/1/properties":             "simd_count 416\nsimd_per_cu 4\nmem_banks_count 2\ngfx_target_version 90010\nlocation_id 768\ndomain 0\ndrm_render_minor 128\n",
		kfd + "topology/nodes/1/mem_banks/0/properties": "heap_type 1\nsize_in_bytes 68702699520\n",
		kfd + "topology/nodes/1/mem_banks/1/properties": "heap_type 0\nsize_in_bytes 1024\n",
		kfd + "proc/50/vram_4242":                       "0\n",
		kfd + "proc/50/queues/0/gpuid":                  "777\n",
	})
	return newTransport(cfg, installation{"/", "/"}, amd{installation{root, "/"}, root + "/sys"}), root
}

func TestAMDInventory(t *testing.T) {
	transport, _ := newAMD(t, Config{Shares: 2})
	got, err := transport.Inventory()
	check.OK(t, err)
	check.Equal(t, got, []wire.Resource{{ID: "gpu/" + mi210, Type: wire.TypeGPU, Shared: true, Capacity: 68702699520, Device: &wire.Device{Model: "gfx90a", Shares: 2, ComputeUnits: 104}}})
	d, err := transport.find(mi210)
	check.OK(t, err)
	check.Equal(t, [][]string{paths(d.own), paths(d.shared)}, [][]string{{"/dev/dri/renderD128"}, {"/dev/kfd"}})
}

// KFD goes on listing a process until its memory and queues are released.
func TestALeaseDoesNotEndWhileTheDriverListsItsProcess(t *testing.T) {
	for file, text := range map[string]string{"vram_4242": "4096", "queues/0/gpuid": "4242"} {
		transport, root := newAMD(t, Config{})
		pod := check.Tree(t, map[string]string{"cgroup.kill": "", "cgroup.procs": ""})
		l := lease.Lease{ID: wire.LeaseID{1}, Resource: "gpu/" + mi210, Size: 68702699520}
		var err error
		l.Intent, err = transport.Prepare(t.Context(), l, wire.Params{Device: &wire.DeviceParams{Cgroup: pod}})
		check.OK(t, err)
		process := root + "/sys/class/kfd/kfd/proc/50/"
		check.OK(t, os.WriteFile(process+file, []byte(text), 0o600))
		check.OK(t, os.RemoveAll(pod))

		check.Says(t, transport.cutOff(t.Context(), l, settlePoll), "process 50 has the GPU")
		check.Says(t, transport.Restore(t.Context(), l.Resource), "in use")
		check.OK(t, os.RemoveAll(process))
		check.OK(t, transport.Teardown(t.Context(), l))
	}
}

func TestAnAMDGPUIsResetAndThenTested(t *testing.T) {
	transport, root := newAMD(t, Config{SelfTest: []string{"sh", "-c", `echo "$0 $1"; exit 1`}})
	check.Says(t, transport.Restore(t.Context(), "gpu/"+mi210), "self-test", "hip 0000:03:00.0")
	transport.cfg.SelfTest = []string{"true"}
	check.OK(t, os.Rename(root+"/sys/kernel", root+"/sys/hidden"))
	check.Says(t, transport.Restore(t.Context(), "gpu/"+mi210), "reset", "amdgpu_gpu_recover")
	check.OK(t, os.Rename(root+"/sys/hidden", root+"/sys/kernel"))
	check.OK(t, transport.Restore(t.Context(), "gpu/"+mi210))
}

func TestANodeWithNoDriverSaysSo(t *testing.T) {
	in := installation{t.TempDir(), "/"}
	_, err := newTransport(Config{}, in, newNVIDIA(in), amd{in, t.TempDir()}).Inventory()
	check.Says(t, err, "no GPU was found", "NVIDIA: no driver", "AMD: no driver")
}
