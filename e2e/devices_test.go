//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
)

// everything has all of n1's GPUs, so that the next such pod must get the very same.
var everything = units{"gpu": gpuShares, "cxl": 1, "rdma-keep": 1}

// useEverything prints "ok" while all of its devices work.
func useEverything() corev1.PodSpec {
	return spec(container("all", everything, "cxl-example >/tmp/cxl & rdma-example >/tmp/rdma & until [ -s /tmp/cxl -a -s /tmp/rdma ]; do busybox sleep 1; done; exec tenant"))
}

// holdsEverything returns the leases of a pod whose devices work.
func (p pod) holdsEverything(t *testing.T) []lease {
	t.Helper()
	leases := p.working(t).leases(t)
	check.Equal(t, resourcesOf(leases)[1:], []string{gpu0, gpu1, "nic/rxe0", "rdma/rxe0"})
	check.Equal(t, p.exec(t, "busybox cut -c1-2 /tmp/cxl /tmp/rdma | busybox sort -u"), "fo\nok")
	return leases
}

func wantFreed(t *testing.T, leases []lease) {
	t.Helper()
	eventually(t, "the leases are gone", func() error {
		if left := query[[]lease](t, "lease", "list"); slices.ContainsFunc(left, func(l lease) bool { return l.Pods[0] == leases[0].Pods[0] }) {
			return fmt.Errorf("%+v", left)
		}
		return nil
	})
	for _, story := range storiesOf(t, leases...) {
		story.want(t, audit.Bind, audit.Free, audit.Teardown)
	}
}

func TestDeviceLifecycle(t *testing.T) {
	slow(t)
	s := newScene(t)
	loadGPUDriver(t)
	makeCXLRegion(t)

	step(t, "an init container shares its pod's leases, and a finished Job frees them", func(t *testing.T) {
		job := spec(container("main", everything, "tenant 1 && busybox cmp $FABRICBIOS_CXL_DIRS/binding.json /work/seen"))
		job.InitContainers = []corev1.Container{container("init", units{"gpu": 1, "cxl": 1, "rdma-keep": 1}, "tenant 1 && busybox cp $FABRICBIOS_CXL_DIRS/binding.json /work/seen")}
		job.RestartPolicy, job.Volumes = corev1.RestartPolicyNever, append(job.Volumes, corev1.Volume{Name: "work"})
		for _, c := range []*corev1.Container{&job.InitContainers[0], &job.Containers[0]} {
			c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "work", MountPath: "/work"})
		}
		s.create(t, batchv1.Job{
			TypeMeta: metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"}, ObjectMeta: metav1.ObjectMeta{Name: "job"},
			Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: corev1.PodTemplateSpec{Spec: job}},
		})
		kubectl(t, "-n", s.namespace, "wait", "job/job", "--for=condition=Complete", "--timeout=3m")
		awaitNoLeases(t)
		binds := slices.DeleteFunc(query[story](t, "audit").only(audit.Bind), func(r audit.Record) bool { return r.Pods[0].Namespace != s.namespace })
		check.Equal(t, len(slices.DeleteFunc(binds, func(r audit.Record) bool { return r.Pods[0] != binds[len(binds)-1].Pods[0] })), 5)
	})

	p := s.run(t, "tenant", useEverything())
	leases := p.holdsEverything(t)

	step(t, "a force-deleted pod's devices go to a pod of the same name", func(t *testing.T) {
		// Left to the kubelet, its processes would last for this long.
		stubborn := useEverything()
		stubborn.TerminationGracePeriodSeconds = new(int64(600))
		for _, next := range []corev1.PodSpec{stubborn, useEverything()} {
			old := on(t, "n1", "pidof tenant")
			p.delete(t, "--force", "--grace-period=0")
			p = s.run(t, p.Name, next)
			p.awaitStatus(t, "{.status.phase}", "Running")
			on(t, "n1", "! grep -s . /proc/"+old+"/cmdline")
			wantFreed(t, leases)
			leases = p.holdsEverything(t)
		}
	})

	for _, program := range []string{"kubelet", "fabricbios-agent", "fabricbiosd"} {
		step(t, "restarting "+program+" disturbs nothing", func(t *testing.T) {
			if testing.Short() && program != "kubelet" {
				t.Skip("slow")
			}
			restart(t, "n1", program)
			awaitRenewals(t, leases)
			check.Equal(t, p.holdsEverything(t), leases)
			awaitAllocatable(t, "gpu", gpuShares)
		})
	}

	step(t, "a restarted container has the same leases", func(t *testing.T) {
		p.crash(t, "all")
		p.awaitMore(t, 2, "ok")
		check.Equal(t, p.leases(t), leases)
	})
}

func TestDevicesExpire(t *testing.T) {
	slow(t)
	s := newScene(t)
	loadGPUDriver(t)
	makeCXLRegion(t)
	computer := s.run(t, "computer", spec(cuda(1))).working(t)
	mapper := s.run(t, "mapper", spec(container("cxl", units{"cxl": 1}, "exec cxl-example"))).working(t)
	leases := leasesOf(t, computer, mapper)
	freeze(t, "n1", "fabricbios-agent")

	awaitNoLeases(t)
	for _, story := range storiesOf(t, leases...) {
		story.want(t, audit.Bind, audit.Expire, audit.Teardown)
	}
	on(t, "n1", "! pidof tenant")
	mapper.cutOff(t)
}

func TestReboot(t *testing.T) {
	slow(t)
	s := newScene(t)
	loadGPUDriver(t)
	makeCXLRegion(t)
	old := s.run(t, "old", useEverything())
	old.holdsEverything(t)

	must(t, "", "reboot", "n1")
	old.awaitStatus(t, "{.status.phase}", "Failed") // The kubelet admits it before any plugin is up.
	kubectl(t, "-n", "fabricbios", "rollout", "status", "daemonset", "--timeout=3m")
	awaitNoLeases(t)
	eventually(t, "no lease directory is left", func() error {
		_, err := lab("", "ssh", "n1", "! ls /var/lib/fabricbios/agent/leases | grep . >&2")
		return err
	})
	loadGPUDriver(t)
	makeCXLRegion(t)
	s.run(t, "replacement", useEverything()).holdsEverything(t)
}

// TestCgroupKernel runs the tests of package cgroup that need the kernel's.
func TestCgroupKernel(t *testing.T) { kernelTests(t, "", "internal/cgroup") }
