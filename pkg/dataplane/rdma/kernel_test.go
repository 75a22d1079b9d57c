//go:build lab

package rdma

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/verbs"
	"fabricbios.io/fabricbios/pkg/dataplane/gpu"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// gpuMemory returns the first bytes of each allocation in the double's second GPU.
func gpuMemory(t *testing.T) (contents []string) {
	t.Helper()
	fds, err := filepath.Glob("/proc/self/fd/*")
	check.OK(t, err)
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); strings.Contains(target, "gpu1-memory") {
			data, err := os.ReadFile(fd)
			check.OK(t, err)
			contents = append(contents, string(data[:5]))
		}
	}
	return contents
}

func TestKernelGPUDirect(t *testing.T) {
	ports := Ports{Sysfs: "/sys"}
	g := NewGPUDirect(Config{Ports: ports, Memory: 8 << 20}, gpu.New(gpu.Config{Direct: []string{"0000:a1:00.0"}}).Memory())
	inventory, err := g.Inventory()
	check.OK(t, err)
	check.Equal(t, []uint64{uint64(len(inventory)), inventory[0].Capacity}, []uint64{1, 8 << 20})

	l := lease.Lease{ID: wire.LeaseID{1}, Resource: inventory[0].ID, Size: 4096}
	_, err = g.Prepare(t.Context(), l, wire.Params{})
	check.Says(t, err, "multiple of 2 MiB")
	l.Size = 2 << 20
	l.Intent, err = g.Prepare(t.Context(), l, wire.Params{})
	check.OK(t, err)
	l.Binding, err = g.Bind(t.Context(), l, wire.Params{})
	check.OK(t, err)

	local, err := ports.List()
	check.OK(t, err)
	var holder verbs.Endpoint
	check.OK(t, holder.Open(local[0].RDMAPort, 4096, false))
	defer holder.Close()
	b := l.Binding.RDMA
	check.OK(t, g.Connect(t.Context(), l, holder.Local))
	check.OK(t, holder.Connect(wire.QueuePair{QPNum: b.QPNum, GID: b.GID, PSN: b.PSN, MTU: b.MTU}))

	check.OK(t, holder.Read(t.Context(), 4096, b.RemoteAddr, b.RKey))
	check.Equal(t, holder.Memory, make([]byte, 4096))
	check.OK(t, holder.Write(t.Context(), copy(holder.Memory, "hello"), b.RemoteAddr, b.RKey))
	check.Equal(t, gpuMemory(t), []string{"hello", "hello"}) // The allocation, and its dma-buf.

	check.OK(t, g.Teardown(t.Context(), l))
	check.Says(t, holder.Write(t.Context(), 5, b.RemoteAddr, b.RKey), "retry counter exceeded")
	check.Equal(t, gpuMemory(t), nil)
}
