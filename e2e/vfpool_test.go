//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

const idle = "exec busybox sleep inf"

func TestVFPool(t *testing.T) {
	slow(t)
	s := newScene(t)
	awaitAllocatable(t, "vf", 2)
	owner := s.run(t, "owner", spec(container("main", units{"vf": 1}, idle)))
	owner.awaitStatus(t, "{.status.phase}", "Running")
	address, other := owner.exec(t, "echo $PCIDEVICE_FABRICBIOS_IO_VF"), vfAddress(t, 4)
	if other == address {
		other = vfAddress(t, 5)
	}
	network := exampleNetworks(t)["vf"]

	step(t, "the pod and Multus are told of the VF", func(t *testing.T) {
		check.Equal(t, owner.exec(t, "echo $PCIDEVICE_FABRICBIOS_IO_VF_INFO"), fmt.Sprintf(`{%q:{"generic":{"deviceID":%[1]q}}}`, address))
		pf := on(t, "n1", "basename $(readlink /sys/class/net/eth1/device)")
		check.Equal(t, on(t, "n1", "cat /var/run/k8s.cni.cncf.io/devinfo/dp/fabricbios.io-vf-"+address+"-device.json"),
			fmt.Sprintf(`{"pci":{"pci-address":%q,"pf-pci-address":%q},"type":"pci","version":"1.1.0"}`, address, pf))
	})

	step(t, "a pod gets only the VF that it was allocated", func(t *testing.T) {
		own, stranger := newSandbox(t, owner.UID), newSandbox(t, "stranger")
		check.Says(t, stranger.try("add", withDevice(network, address)), "allocated to the pod")
		check.Says(t, own.try("add", withDevice(network, other)), "allocated to the pod")
		check.Says(t, stranger.try("add", withKeys(network, `"runtimeConfig": {"deviceID": "`+other+`"}`)), "set deviceID")
		own.call(t, "add", withDevice(network, address))
		own.run(t, pingN2)
		awaitAllocatable(t, "vf", 2)
		own.call(t, "del", withDevice(network, address))
	})

	step(t, "health follows the carrier", func(t *testing.T) {
		on(t, "n1", "ip link set eth1 down")
		defer awaitAllocatable(t, "vf", 2)
		defer on(t, "n1", "ip link set eth1 up")
		awaitAllocatable(t, "vf", 0)
	})

	step(t, "health follows a fence", func(t *testing.T) {
		own, override := newSandbox(t, owner.UID), "/sys/bus/pci/devices/"+address+"/driver_override"
		own.call(t, "add", withDevice(network, address))
		on(t, "n1", "echo none >"+override)
		own.call(t, "del", withDevice(network, address))
		on(t, "n1", "echo >"+override)
		defer awaitAllocatable(t, "vf", 2)
		defer must(t, "", "fabricctl", "resource", "remediate", "vf/"+address)
		awaitAllocatable(t, "vf", 1)
	})

	step(t, "VFs are added only while none is in use", func(t *testing.T) {
		const device = "/sys/class/net/eth1/device/"
		name := on(t, "n2", "pid=$(pidof -s fabricbiosd); kill -STOP $pid; echo 0 >"+device+"sriov_numvfs; echo 2 >"+device+"sriov_numvfs; "+
			"name=$(ls "+device+"virtfn1/net); ip link set $name up; kill -CONT $pid; echo $name")
		await := func(what, want string, got func() string) {
			eventually(t, what, func() error {
				if got := got(); !strings.Contains(got, want) {
					return fmt.Errorf("got %s", got)
				}
				return nil
			})
		}
		await("the provider says why there are not more", "keeps its 2 VFs", func() string { return fmt.Sprint(query[[]offer](t, "resource", "list")) })
		on(t, "n2", "ip link set "+name+" down")
		await("there are seven", "7", func() string { return on(t, "n2", "cat "+device+"sriov_numvfs") })
	})
}

func TestVFIO(t *testing.T) {
	s := newScene(t)
	awaitAllocatable(t, "vfio", 1)
	address := vfAddress(t, 6)
	network := withKeys(withDevice(exampleNetworks(t)["vfio"], address), `"mac": "02:00:00:00:00:66", "onLoss": "keep"`)

	// The init container holds the pod back until ADD, which under Multus comes first.
	dpdk := spec(container("dpdk", units{"vfio": 1}, "exec vfio"), container("bystander", nil, idle))
	dpdk.InitContainers = []corev1.Container{container("gate", nil, "until [ -e "+programs+"/go ]; do busybox sleep 1; done")}
	first := s.run(t, "first", dpdk)
	first.awaitStatus(t, "{.status.initContainerStatuses[0].started}", "true")
	attachment := newSandbox(t, first.UID)
	attachment.call(t, "add", network)
	check.Equal(t, query[[]lease](t, "lease", "list"), nil)
	on(t, "n1", "touch "+programs+"/go")
	defer on(t, "n1", "rm "+programs+"/go")
	leases := leasesOf(t, first.working(t))

	step(t, "the pod drives the VF, with its network's settings", func(t *testing.T) {
		contains(t, on(t, "n1", "ip link show eth1 | grep 'vf 6'"), "02:00:00:00:00:66", "vlan 7")
		binding := first.bindings(t, agentapi.VFIODirsVariable)[0].VFIO
		check.Equal(t, []any{binding.VF, binding.Index}, []any{address, uint16(6)})
		contains(t, first.exec(t, "echo $PCIDEVICE_FABRICBIOS_IO_VFIO_INFO"), `"dev-mount":"`+binding.Group+`"`)
		attachment.call(t, "check", network)
	})

	step(t, "revocation ends its holder, and no other container", func(t *testing.T) {
		revoke(t, leases...)
		on(t, "n1", "! pidof vfio && ! ip link show eth1 | grep -E 'vlan 7|02:00:00:00:00:66'")
		first.awaitEvent(t, "Failed", wire.Barred.Error())
		check.Equal(t, first.get(t, `{.status.containerStatuses[?(@.name=="bystander")].restartCount}`), "0")
		storiesOf(t, leases...)[0].want(t, audit.Bind, audit.Revoke, audit.Teardown)
		check.Says(t, attachment.try("check", network), "revoked")
		attachment.call(t, "del", network)
		first.delete(t)
	})

	step(t, "a holder that will not go fences the VF", func(t *testing.T) {
		slow(t)
		thaw := freezeFilesystem(t)
		stuck := s.run(t, "stuck", spec(container("dpdk", units{"vfio": 1}, "exec vfio "+frozen+"/file")))
		eventually(t, "the holder blocks", func() error {
			_, err := lab("", "ssh", "n1", "grep -q '^State:.D' /proc/$(pidof vfio)/status")
			return err
		})
		_, err := fabricctl("lease", "revoke", leasesOf(t, stuck)[0].ID.String())
		check.Says(t, err, "does not end")
		awaitAllocatable(t, "vfio", 0)
		thaw()
		must(t, "", "fabricctl", "resource", "remediate", "vf/"+address)
		awaitAllocatable(t, "vfio", 1)
	})
}
