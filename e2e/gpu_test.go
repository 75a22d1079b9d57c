//go:build e2e

package e2e

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

// n1 has two GPUs of two shares each, from the double in the directory nvidia.
const (
	gpu0, gpu1 = "gpu/GPU-00000000-0000-0000-0000-000000000000", "gpu/GPU-00000000-0000-0000-0000-000000000001"
	gpuShares  = 4
	double     = "/dev/nvidia-double"
)

func loadGPUDriver(t *testing.T) {
	t.Helper()
	check.OK(t, compile())
	on(t, "n1", programs+"/driver.sh")
	awaitAllocatable(t, "gpu", gpuShares)
}

func cuda(shares int64) corev1.Container {
	return container("cuda", units{"gpu": shares}, "exec tenant")
}

func remediate(id string) error {
	_, err := fabricctl("resource", "remediate", id)
	return err
}

func TestGPU(t *testing.T) {
	s := newScene(t)
	step(t, "the driver loads after the plugin", func(t *testing.T) {
		on(t, "n1", "rm -rf /dev/nvidia*")
		awaitAllocatable(t, "gpu", 0)
		if why := awaitOffer(t, "gpu", "UNAVAILABLE").Reason; !strings.Contains(strings.ToLower(why), "driver") && !strings.Contains(why, "nvidia-modprobe") {
			t.Errorf("the reason for having no GPU is %q", why)
		}
		loadGPUDriver(t)
	})

	victim := s.run(t, "victim", spec(cuda(1), container("sidecar", nil, "exec busybox sleep inf")))
	neighbour := s.run(t, "neighbour", spec(cuda(1)))
	leases := leasesOf(t, victim.working(t), neighbour.working(t))

	step(t, "two pods share one GPU, and have no other", func(t *testing.T) {
		check.Equal(t, []string{leases[0].Resource, leases[1].Resource}, []string{gpu0, gpu0})
		check.Equal(t, victim.exec(t, "echo /dev/nvidia* /usr/bin/nvidia*"), "/dev/nvidia-uvm /dev/nvidia0 /dev/nvidiactl /usr/bin/nvidia-smi")
		got := *victim.bindings(t, agentapi.GPUDirsVariable)[0].GPU
		check.Equal(t, got, agentapi.GPUBinding{
			Lease: leases[0].ID, Resource: gpu0, Access: wire.GPUAllocate | wire.GPUCopy | wire.GPULaunch | wire.GPUGraphics,
			Queues: wire.GPUCap{Limit: 4}, Memory: wire.GPUCap{Limit: 512 << 20}, RevocationEpoch: got.RevocationEpoch,
		})
	})

	step(t, "revocation ends that lease's container and no other", func(t *testing.T) {
		epoch := neighbour.bindings(t, agentapi.GPUDirsVariable)[0].GPU.RevocationEpoch
		revoke(t, leases[0])
		check.Equal(t, on(t, "n1", "pgrep -cx tenant"), "1")
		storiesOf(t, leases[0])[0].want(t, audit.Bind, audit.Revoke, audit.Teardown)
		victim.awaitKilled(t, "cuda")
		victim.awaitEvent(t, "Failed", wire.Barred.Error())
		check.Equal(t, victim.get(t, "{.status.containerStatuses[1].restartCount} {.status.containerStatuses[1].started}"), "0 true")
		check.Equal(t, leasesOf(t, neighbour.working(t)), leases[1:])

		victim.delete(t)
		next := s.run(t, "next", spec(cuda(1))).working(t).bindings(t, agentapi.GPUDirsVariable)[0].GPU
		check.Equal(t, []any{string(next.Resource), next.RevocationEpoch}, []any{gpu0, epoch + 1})
	})

	step(t, "a hardware XID fences the GPU, and a program's own does not", func(t *testing.T) {
		for _, xid := range []string{"0 43", "1 79"} {
			on(t, "n1", "echo "+xid+" >"+double+"/xid; while [ -e "+double+"/xid ]; do sleep 1; done")
		}
		if why := awaitOffer(t, gpu1, "FENCED").Reason; !strings.Contains(why, "XID 79") {
			t.Errorf("the reason for the fence is %q", why)
		}
		awaitOffer(t, gpu0, "LEASED")
		awaitAllocatable(t, "gpu", gpuShares/2)
	})

	step(t, "only a reset and a self-test clear the fence", func(t *testing.T) {
		on(t, "n1", "touch "+double+"/broken")
		check.Says(t, remediate(gpu1), "stays fenced", "self-test", "the GPU computed")
		on(t, "n1", "rm "+double+"/broken")
		check.OK(t, remediate(gpu1))
		check.Equal(t, on(t, "n1", "cat "+double+"/nvidia-smi.log"), "--gpu-reset --id=0000:a1:00.0\n--gpu-reset --id=0000:a1:00.0")
		awaitAllocatable(t, "gpu", gpuShares)
		neighbour.working(t)
	})
}

func TestStuckGPUHolder(t *testing.T) {
	slow(t)
	s := newScene(t)
	loadGPUDriver(t)
	thaw := freezeFilesystem(t)
	holder := s.run(t, "holder", spec(container("cuda", units{"gpu": 2}, "busybox touch "+frozen+"/file 3</dev/nvidia0 & exec tenant"))).working(t)
	heir := s.run(t, "heir", spec(cuda(gpuShares)))

	step(t, "processes that outlive their pod fence the GPU", func(t *testing.T) {
		holder.delete(t, "--force", "--grace-period=0")
		if why := awaitOffer(t, gpu0, "FENCED").Reason; !strings.Contains(why, "does not end") {
			t.Errorf("the reason for the fence is %q", why)
		}
		awaitAllocatable(t, "gpu", gpuShares/2)
		heir.awaitEvent(t, "Failed", wire.Fenced.Error())
		check.Says(t, remediate(gpu0), "stays fenced", "does not end")
	})

	step(t, "a restart clears no fence", func(t *testing.T) {
		thaw()
		restart(t, "n1", "fabricbiosd")
		awaitOffer(t, gpu0, "FENCED")
		restart(t, "n1", "fabricbios-agent")
		awaitAgentLog(t, "resource=fabricbios.io/gpu healthy=2 units=4")
		awaitAllocatable(t, "gpu", gpuShares/2)
		check.Equal(t, heir.get(t, "{.status.containerStatuses[0].started}"), "false")
	})

	step(t, "remediation hands the GPU on", func(t *testing.T) {
		check.OK(t, remediate(gpu0))
		heir.awaitMore(t, 2, "ok")
		awaitAllocatable(t, "gpu", gpuShares)
	})
}

// A kubelet that has restarted calls no plugin until that registers again.
func TestGPUWithoutAgent(t *testing.T) {
	slow(t)
	s := newScene(t)
	loadGPUDriver(t)
	p := s.run(t, "tenant", spec(container("cuda", units{"gpu": 1}, "while :; do tenant; busybox sleep 1; done"))).working(t)
	l := leasesOf(t, p)[0]
	freeze(t, "n1", "fabricbios-agent")
	restart(t, "n1", "kubelet")
	awaitAllocatable(t, "gpu", 0)
	p.working(t)
	revoke(t, l)
	p.awaitKilled(t, "cuda")
	if o := p.awaitMore(t, 2, "FAILED"); o.count("ok") > 0 {
		t.Fatalf("the restarted container used the GPU:\n%s", strings.Join(o, "\n"))
	}
}

func TestGPUCheck(t *testing.T) {
	slow(t)
	loadGPUDriver(t)
	out := on(t, "n1", install(t, "fabricbios-gpu-check", "build", "../cmd/fabricbios-gpu-check")+" --rounds 1 --duration 1ms --gpu 0000:A1:00.0")
	t.Log(out)
	for _, want := range []string{"000000000001: Test double, 1024 MiB, 8 SMs", "ok: each revocation", "ok: so did an expiry", "\nrenew ", "\nkernel "} {
		if !strings.Contains(out, want) {
			t.Errorf("it did not print %q", want)
		}
	}
	check.Equal(t, on(t, "n1", "find /tmp /sys/fs/cgroup -maxdepth 1 -name 'fabricbios-gpu-check-*'"), "")
}

// TestGPUDirect runs the tests of package rdma that need an RDMA device and a GPU.
func TestGPUDirect(t *testing.T) {
	slow(t)
	loadGPUDriver(t)
	kernelTests(t, "LD_PRELOAD="+programs+"/dmabuf.so", "pkg/dataplane/rdma")
}
