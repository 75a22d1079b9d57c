package device

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestAPodHasOneLeaseOnAGPUAndNoCDIDeviceBeforeIt(t *testing.T) {
	n := newNode(t)
	n.addPod("p", corev1.PodPending)
	init := n.admit("p", "a@0")
	main, sidecar := n.admit("p", "a@0", "a@1", "b@0"), n.admit("p", "a@2")
	check.Equal(t, exists(n.dirs.cdi.path(init)), false)

	check.OK(t, n.start(gpus, "a@0"))
	check.Equal(t, n.leases(), map[string]uint64{"p gpu/a": 30})
	check.OK(t, n.start(gpus, "a@0", "a@1", "b@0"))
	check.Equal(t, n.leases(), map[string]uint64{"p gpu/a": 30, "p gpu/b": 10})
	check.Equal(t, []bool{exists(n.dirs.cdi.path(main)), exists(n.dirs.cdi.path(sidecar))}, []bool{true, false})

	lease := agentapi.LeaseDir(main)
	check.OK(t, lease.Send(t.Context(), agentapi.LeaseRequest{}))
	check.Is(t, lease.Send(t.Context(), agentapi.LeaseRequest{Bind: &agentapi.QueuePair{}}), wire.Unsupported)
	binding, err := lease.Binding()
	check.OK(t, err)
	n.provider.Revoke(t, binding.Lease)
	check.Eventually(t, "the pod is told", func() bool { return wire.StatusOf(lease.Send(t.Context(), agentapi.LeaseRequest{})) == wire.LeaseEnded })
	check.Is(t, n.start(gpus, "a@2"), wire.Barred)
}

func TestAUnitIsHandedOnBeforeTheReconcilerHasRun(t *testing.T) {
	n, all := newNode(t), []string{"a@0", "a@1", "a@2", "a@3"}
	n.addPod("old", corev1.PodRunning)
	old := n.admit("old", all...)
	check.OK(t, n.start(gpus, all...))

	n.addPod("new", corev1.PodPending)
	n.admit("new", all...)
	check.Says(t, n.start(gpus, all...), "2 running pods")
	n.deletePod("old")
	check.OK(t, n.start(gpus, all...))
	check.Equal(t, n.leases(), map[string]uint64{"new gpu/a": 40})
	check.Equal(t, []bool{exists(old), exists(n.dirs.cdi.path(old))}, []bool{false, false})
}

func TestOnlyAnOldDirectoryWithNoLivePodIsSweptUp(t *testing.T) {
	n := newNode(t)
	n.addPod("waiting", corev1.PodPending)
	n.addPod("failed", corev1.PodFailed)
	waiting, failed, unseen := n.admit("waiting", "a@0"), n.admit("failed", "a@1"), n.admit("unseen", "a@2")
	for _, dir := range []string{waiting, failed} {
		check.OK(t, os.Chtimes(dir, time.Time{}, time.Now().Add(-2*unclaimedFor)))
	}
	check.OK(t, n.reconcile(t.Context()))
	check.Equal(t, []bool{exists(waiting), exists(failed), exists(unseen)}, []bool{true, false, true})
	check.Equal(t, n.leases(), nil)
}

func TestEachRDMAUnitKeepsItsPortAcrossARestart(t *testing.T) {
	n := newNode(t)
	n.addPod("p", corev1.PodPending)
	units := []string{"nic-3", "nic-0", "nic-1"}
	reply := n.allocate(nics, units...)
	check.Equal(t, reply.GetEnvs(), map[string]string{
		agentapi.RDMADirsVariable:  "/run/fabricbios/rdma/nic-0:/run/fabricbios/rdma/nic-1:/run/fabricbios/rdma/nic-3",
		agentapi.RDMAPortsVariable: "first:1,second:1,second:1",
	})
	n.record("p", nics, reply, units...)
	check.OK(t, n.start(nics, units...))
	check.Equal(t, n.leases(), map[string]uint64{"p nic/first": 0, "p nic/second": 0})

	n.dirs.close()
	n.manager = newManager(n.Config)
	check.OK(t, n.dirs.resume(t.Context()))
	last := agentapi.LeaseDir(reply.GetMounts()[2].GetHostPath())
	check.OK(t, last.Send(t.Context(), agentapi.LeaseRequest{}))
	binding, err := last.Binding()
	check.OK(t, err)
	check.Equal(t, binding.NIC.Device, "second")
}

func TestARunningPodWhoseAllocationNamesNoPortGetsItsLeaseLate(t *testing.T) {
	n := newNode(t)
	n.addPod("p", corev1.PodRunning)
	n.record("p", nics, &deviceplugin.ContainerAllocateResponse{
		Devices: []*deviceplugin.DeviceSpec{{HostPath: "/dev/infiniband/uverbs1"}},
		Mounts:  []*deviceplugin.Mount{{HostPath: filepath.Join(n.Dir, "dir"), ContainerPath: "/run/fabricbios/rdma/nic-0"}},
	}, "nic-0")
	check.OK(t, n.reconcile(t.Context()))
	check.Equal(t, n.leases(), map[string]uint64{"p nic/second": 0})
}

func TestWhatIsOffered(t *testing.T) {
	n, share := newNode(t), &wire.Device{Shares: 1, NUMA: new(uint16(1))}
	n.restock([]wire.Resource{
		{ID: "gpu/fenced", Device: share, Fence: &wire.Fence{Cause: "XID 79"}},
		{ID: "gpu/foreign", Device: share, Unavailable: "in use"},
		{ID: "gpu/leased", Device: share, Unavailable: "in use", Leases: 1},
		{ID: "nic/second", Fence: &wire.Fence{}},
	})
	healthy := func(resource string) (ids []string, _ error) {
		units, why := n.units(n.stock.Load(), resource)
		for _, u := range slices.DeleteFunc(units, func(u unit) bool { return !u.healthy }) {
			ids = append(ids, u.id)
		}
		return ids, why
	}
	ids, why := healthy(gpus)
	check.Equal(t, ids, []string{"leased@0"})
	check.Says(t, why, "gpu/fenced is fenced: XID 79", "gpu/foreign: in use")
	list, _ := advertise([]unit{{place: share}})
	check.Equal(t, list.GetDevices()[0].GetTopology().GetNodes()[0].GetID(), 1)

	ids, _ = healthy(nics)
	check.Equal(t, ids, []string{"nic-0", "nic-2"})
	n.Classes["x/one"], n.Classes["x/none"] = Class{Kind: wire.KindNIC, Units: 2, Ports: []string{"FIRST/1"}}, Class{Kind: wire.KindNIC, Units: 2, Ports: []string{"third"}}
	ids, _ = healthy("x/one")
	check.Equal(t, ids, []string{"one-0", "one-1"})
	_, why = healthy("x/none")
	check.Says(t, why, `no active RDMA port matches ["third"]`)

	n.Cgroups, n.Resources = "", map[string]int{"x/region": 1}
	n.Classes = n.allClasses()
	_, why = healthy(nics)
	check.Is(t, why, errNoCgroups)
	ids, _ = healthy("x/region")
	check.Equal(t, ids, []string{"region-0"})
}
