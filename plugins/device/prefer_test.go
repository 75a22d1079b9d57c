package device

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	deviceplugin "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"fabricbios.io/fabricbios/internal/check"
)

// prefer asks for some units, of all but those that are taken.
func (n *node) prefer(resource string, size int32, mustInclude []string, taken ...string) []string {
	request := &deviceplugin.ContainerPreferredAllocationRequest{AllocationSize: size, MustIncludeDeviceIDs: mustInclude}
	units, _ := n.units(n.stock.Load(), resource)
	for _, u := range slices.Backward(units) {
		if !slices.Contains(taken, u.id) {
			request.AvailableDeviceIDs = append(request.AvailableDeviceIDs, u.id)
		}
	}
	reply, err := n.plugin(resource).GetPreferredAllocation(n.t.Context(), &deviceplugin.PreferredAllocationRequest{ContainerRequests: []*deviceplugin.ContainerPreferredAllocationRequest{request}})
	check.OK(n.t, err)
	return reply.GetContainerResponses()[0].GetDeviceIDs()
}

func TestSharesArePackedAndPortsAreSpread(t *testing.T) {
	n := newNode(t)
	check.Equal(t, n.prefer(gpus, 1, nil, "b@0"), []string{"b@1"})
	check.Equal(t, n.prefer(gpus, 4, nil, "a@0"), []string{"b@0", "b@1", "b@2", "b@3"})
	check.Equal(t, n.prefer(gpus, 2, []string{"b@2"}), []string{"b@2", "b@0"})
	check.Equal(t, n.prefer(nics, 2, nil), []string{"nic-1", "nic-0"})
}

func TestANICGoesNearItsContainersGPU(t *testing.T) {
	n := newNode(t)
	reply := n.allocate(gpus, "b@0")
	check.Equal(t, n.prefer(nics, 1, nil), []string{"nic-0"})
	n.record("p", gpus, reply, "b@0") // Whoever asks next is another container.
	check.Equal(t, n.prefer(nics, 1, nil), []string{"nic-1"})
}

func TestANICThatComesFirstGoesNearAFreeGPU(t *testing.T) {
	n, taken := newNode(t), []string{"a@0", "a@1", "a@2", "a@3"}
	n.addPod("p", corev1.PodRunning)
	n.admit("p", taken...)
	check.Equal(t, n.prefer(nics, 1, nil), []string{"nic-0"})
	n.allocate(nics, "nic-0")
	check.Equal(t, n.prefer(gpus, 1, nil), []string{"b@0"})
}
