// Package rdmaclient reads and writes a pod's leased memory regions. It talks to
// the agent once, to connect; every transfer after that is plain ibverbs.
package rdmaclient

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"fabricbios.io/fabricbios/internal/verbs"
	"fabricbios.io/fabricbios/pkg/agentapi"
)

// bufferSize is the most that one work request moves. It fits the smallest usual memlock limit.
const bufferSize = 32 << 10

// Dirs returns the lease directory of each region that the container was given.
func Dirs() []string { return filepath.SplitList(os.Getenv(agentapi.RDMADirsVariable)) }

// A Region is leased memory on a provider. It is safe for concurrent use, one
// transfer at a time. After a transfer fails, only Check and Close are of use.
type Region struct {
	dir     agentapi.LeaseDir
	binding agentapi.Binding

	mu       sync.Mutex
	endpoint verbs.Endpoint
}

// Open connects to the region of a lease directory. That disconnects any earlier
// Region of the same lease, and keeps the memory's contents.
func Open(ctx context.Context, dir string) (*Region, error) {
	r := &Region{dir: agentapi.LeaseDir(dir)}
	var err error
	if r.binding, err = r.dir.Binding(); err != nil {
		return nil, err
	}
	if r.binding.RDMA == nil {
		return nil, fmt.Errorf("%s is not the directory of an RDMA region", dir)
	}
	if err = r.endpoint.Open(r.binding.RDMA.Local, bufferSize, false); err == nil {
		err = r.dir.Send(ctx, agentapi.LeaseRequest{Bind: new(agentapi.NewQueuePair(r.endpoint.Local))})
	}
	if err == nil {
		err = r.endpoint.Connect(r.binding.RDMA.Remote.Wire())
	}
	if err != nil {
		return nil, errors.Join(err, r.endpoint.Close())
	}
	return r, nil
}

// Size returns the region's length in bytes.
func (r *Region) Size() uint64 { return r.binding.RDMA.Length }

// Provider returns the name of the machine that has the memory.
func (r *Region) Provider() string { return r.binding.Provider }

// Write copies p into the region at offset, with RDMA WRITE.
func (r *Region) Write(ctx context.Context, p []byte, offset uint64) error {
	return r.eachChunk(p, offset, func(chunk []byte, addr uint64) error {
		return r.endpoint.Write(ctx, copy(r.endpoint.Memory, chunk), addr, r.binding.RDMA.RKey)
	})
}

// Read fills p from the region at offset, with RDMA READ.
func (r *Region) Read(ctx context.Context, p []byte, offset uint64) error {
	return r.eachChunk(p, offset, func(chunk []byte, addr uint64) error {
		err := r.endpoint.Read(ctx, len(chunk), addr, r.binding.RDMA.RKey)
		if err == nil {
			copy(chunk, r.endpoint.Memory)
		}
		return err
	})
}

func (r *Region) eachChunk(p []byte, offset uint64, transfer func(chunk []byte, addr uint64) error) error {
	if offset > r.Size() || uint64(len(p)) > r.Size()-offset {
		return fmt.Errorf("%d bytes at offset %d do not fit in a region of %d", len(p), offset, r.Size())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for chunk := range slices.Chunk(p, bufferSize) {
		if err := transfer(chunk, r.binding.RDMA.RemoteAddr+offset); err != nil {
			return err
		}
		offset += uint64(len(chunk))
	}
	return nil
}

// Check asks the agent whether the lease is still held. If it is not, the error
// matches wire.LeaseEnded and gives the reason.
func (r *Region) Check(ctx context.Context) error { return r.dir.Send(ctx, agentapi.LeaseRequest{}) }

// Close disconnects. The lease lasts until the pod ends.
func (r *Region) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.endpoint.Close()
}
