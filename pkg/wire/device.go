package wire

// A Device describes the hardware behind a resource that a pod opens on its own node.
type Device struct {
	Model string `tlv:"1"`
	// PCIPath is the root complex and the bridges above the device, and then the
	// device: "pci0000:00/0000:00:01.0/0000:01:00.0". It is empty if not known.
	PCIPath string  `tlv:"2"`
	NUMA    *uint16 `tlv:"3"`
	// Shares is how many equal parts of its capacity can be leased.
	Shares uint16 `tlv:"4"`
	// ComputeUnits counts a GPU's streaming multiprocessors or compute units.
	ComputeUnits uint32 `tlv:"5"`
}

// DeviceParams says who is to use a device, so that the provider can cut them off unaided.
type DeviceParams struct {
	// Cgroup is the directory of the pod's cgroup on the provider's own machine.
	Cgroup string `tlv:"1"`
	// Marks are the names of directories that only the lease's containers have mounted.
	Marks []string `tlv:"2"`
}

// A DeviceBinding is what a container must be given to use a device.
type DeviceBinding struct {
	Nodes []DeviceNode `tlv:"0x0801"`
	Files []DriverFile `tlv:"0x0802"`
}

// A DeviceNode is a character device. Path is its place in a container.
type DeviceNode struct {
	Path     string `tlv:"1"`
	HostPath string `tlv:"2"`
	Major    uint32 `tlv:"3"`
	Minor    uint32 `tlv:"4"`
}

// A DriverFile is a library or program that must match the host's kernel driver.
type DriverFile struct {
	Path     string `tlv:"1"`
	HostPath string `tlv:"2"`
}

// GPUAccess is the operation mask of §3.6.
type GPUAccess uint32

// The operations on a GPU.
const (
	GPUAllocate GPUAccess = 1 << iota
	GPUCopy
	GPULaunch
	GPUGraphics
)

// A GPUBinding has the fields of §3.6.
type GPUBinding struct {
	Lease    LeaseID    `tlv:"0x0601"`
	Resource ResourceID `tlv:"0x0602"`
	Access   GPUAccess  `tlv:"0x0603"`
	// Queues is in compute units, and Memory in bytes.
	Queues GPUCap `tlv:"0x0604"`
	Memory GPUCap `tlv:"0x0605"`
	// RevocationEpoch counts the revocations on the GPU before this lease.
	RevocationEpoch uint64 `tlv:"0x0606"`
}

// A GPUCap is a lease's part of something that a GPU has.
type GPUCap struct {
	Limit uint64 `tlv:"1" json:"limit"`
	// Enforced says that the holder cannot take more. Otherwise the limit is only accounted.
	Enforced bool `tlv:"2" json:"enforced"`
}

// A CXLBinding names a slice of a CXL region, as §3.7 asks.
type CXLBinding struct {
	Region string `tlv:"0x0701" json:"region"`
	// Targets are where the region is decoded, in the order of its interleave.
	Targets []CXLTarget `tlv:"0x0702" json:"targets"`
	// Start is a host physical address.
	Start  uint64 `tlv:"0x0703" json:"start"`
	Length uint64 `tlv:"0x0704" json:"length"`
	// Align is what the offset and the length of a mapping must be multiples of.
	Align uint64 `tlv:"0x0705" json:"align"`
}

// A CXLTarget is an endpoint port and its decoder, as Linux names them.
type CXLTarget struct {
	Port    string `tlv:"1" json:"port"`
	Decoder string `tlv:"2" json:"decoder"`
}
