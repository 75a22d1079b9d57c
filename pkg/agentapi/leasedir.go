package agentapi

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"fabricbios.io/fabricbios/internal/unixsock"
	"fabricbios.io/fabricbios/pkg/wire"
)

// The names that a pod sees.
const (
	// RDMADirsVariable lists the pod's RDMA lease directories, separated by colons.
	RDMADirsVariable = "FABRICBIOS_RDMA_DIRS"
	// GPUDirsVariable and CXLDirsVariable do so for its GPUs and its slices of CXL memory.
	GPUDirsVariable = "FABRICBIOS_GPU_DIRS"
	CXLDirsVariable = "FABRICBIOS_CXL_DIRS"
	// VFIODirsVariable does so for the VFs that it has through VFIO.
	VFIODirsVariable = "FABRICBIOS_VFIO_DIRS"
	// RDMAPortsVariable gives the DEVICE:PORT of each RDMA directory, separated by commas as in NCCL_IB_HCA.
	RDMAPortsVariable = "FABRICBIOS_RDMA_PORTS"

	BindingFile = "binding.json"
	LeaseSocket = "lease.sock"
)

// A Binding is the content of BindingFile.
type Binding struct {
	Lease    wire.LeaseID `json:"lease"`
	Provider string       `json:"provider"`
	RDMA     *RDMABinding `json:"rdma,omitempty"`
	NIC      *NICBinding  `json:"nic,omitempty"`
	GPU      *GPUBinding  `json:"gpu,omitempty"`
	CXL      *CXLBinding  `json:"cxl,omitempty"`
	VFIO     *VFIOBinding `json:"vfio,omitempty"`
}

// A VFIOBinding is a virtual function, under the names of the specification.
type VFIOBinding struct {
	VF    string `json:"vf_pci_addr"`
	Index uint16 `json:"vf_index"`
	PF    string `json:"pf_pci_addr"`
	// Group is the device to open.
	Group string `json:"group"`
}

// A NICBinding is the lease on the node's own RDMA device.
type NICBinding struct {
	Lease wire.LeaseID `json:"lease"`
	RDMAPort
}

// A GPUBinding is a wire.GPUBinding under the names of the specification.
type GPUBinding struct {
	Lease           wire.LeaseID    `json:"lease_id"`
	Resource        wire.ResourceID `json:"gpu_resource_id"`
	Access          wire.GPUAccess  `json:"access_caps"`
	Queues          wire.GPUCap     `json:"queue_caps"`
	Memory          wire.GPUCap     `json:"mem_caps"`
	RevocationEpoch uint64          `json:"revocation_epoch"`
}

// A CXLBinding is a slice of CXL memory.
type CXLBinding struct {
	// Path is the DAX device to map.
	Path string `json:"path"`
	wire.CXLBinding
}

// An RDMABinding is a leased memory region, and the way to it.
type RDMABinding struct {
	RKey       uint32 `json:"rkey"`
	RemoteAddr uint64 `json:"remoteAddr"`
	Length     uint64 `json:"length"`
	// Remote is the provider's queue pair.
	Remote QueuePair `json:"remote"`
	// Local is the port of this node that the pod should use.
	Local RDMAPort `json:"local"`
}

// A QueuePair is one end of a reliable connection. A GID is written like an IPv6 address.
type QueuePair struct {
	QPNum uint32     `json:"qpNum"`
	PSN   uint32     `json:"psn"`
	GID   netip.Addr `json:"gid"`
	LID   uint16     `json:"lid"`
	// MTU is in bytes.
	MTU uint16 `json:"mtu"`
}

// An RDMAPort is one GID of one port of a local device.
type RDMAPort struct {
	Device   string     `json:"device"`
	Port     uint8      `json:"port"`
	GIDIndex uint8      `json:"gidIndex"`
	GID      netip.Addr `json:"gid"`
}

// NewQueuePair is the inverse of QueuePair.Wire.
func NewQueuePair(q wire.QueuePair) QueuePair {
	return QueuePair{QPNum: q.QPNum, PSN: q.PSN, GID: netip.AddrFrom16(q.GID), LID: q.LID, MTU: q.MTU}
}

// Wire returns the queue pair as LEASE_BIND carries it.
func (q QueuePair) Wire() wire.QueuePair {
	return wire.QueuePair{QPNum: q.QPNum, PSN: q.PSN, GID: q.GID.As16(), LID: q.LID, MTU: q.MTU}
}

// A LeaseRequest is the one JSON object that a pod sends on a connection to LeaseSocket.
type LeaseRequest struct {
	// Bind connects the provider's queue pair to this one. Without it, the request
	// only asks whether the lease is still held.
	Bind *QueuePair `json:"bind,omitempty"`
}

// A LeaseDir is the path of a lease directory.
type LeaseDir string

// Binding reads the directory's BindingFile.
func (d LeaseDir) Binding() (Binding, error) {
	path := filepath.Join(string(d), BindingFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return Binding{}, err
	}
	var binding Binding
	if err := json.Unmarshal(data, &binding); err != nil {
		return Binding{}, fmt.Errorf("%s: %w", path, err)
	}
	return binding, nil
}

// Send makes a request. Once the lease is lost, the error matches wire.LeaseEnded.
func (d LeaseDir) Send(ctx context.Context, request LeaseRequest) error {
	_, err := unixsock.CallJSON[wire.Empty](ctx, filepath.Join(string(d), LeaseSocket), request)
	return err
}
