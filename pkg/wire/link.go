package wire

// Params is what a holder adds to a token's terms in LEASE_ALLOC.
type Params struct {
	Link   *LinkParams   `tlv:"0x0580"`
	Device *DeviceParams `tlv:"0x0800"`
	NVMe   *NVMeParams   `tlv:"0x0300"`
}

// LinkParams says where a provider is to put a network interface, and how to set it up.
type LinkParams struct {
	// Netns is the path of the pod's network namespace on the provider's own machine.
	Netns string `tlv:"1"`
	Name  string `tlv:"2"`
	// MAC and MTU are left to the kernel when unset.
	MAC     *[6]byte      `tlv:"3"`
	MTU     uint32        `tlv:"4"`
	VF      VFSettings    `tlv:"5"`
	Macvlan MacvlanParams `tlv:"6"`
	// Allocated is the agent's word that the kubelet gave the VF to the pod.
	Allocated bool `tlv:"7"`
}

// VFSettings are applied on the physical function. A nil field is left as it is.
type VFSettings struct {
	MAC        *[6]byte `tlv:"1"`
	VLAN       *VLAN    `tlv:"2"`
	SpoofCheck *bool    `tlv:"3"`
	Trust      *bool    `tlv:"4"`
	// LinkState is one of the kernel's IFLA_VF_LINK_STATE values.
	LinkState *uint8 `tlv:"5"`
	// MinRate and MaxRate are in Mbit/s, and zero means no limit.
	MinRate *uint32 `tlv:"6"`
	MaxRate *uint32 `tlv:"7"`
}

// A VLAN is the tag that a NIC adds to a VF's frames. ID 0 means none.
type VLAN struct {
	ID  uint16 `tlv:"1"`
	QoS uint8  `tlv:"2"`
	// EtherType is 0x8100 for 802.1Q or 0x88a8 for 802.1ad.
	EtherType uint16 `tlv:"3"`
}

// A VF describes a virtual function that is in a pool.
type VF struct {
	Pool string `tlv:"1"`
	// Advertised says that the kubelet hands the VF out, as the extended resource of its pool.
	Advertised bool       `tlv:"2"`
	PF         PCIAddress `tlv:"3"`
	Carrier    bool       `tlv:"4"`
	// Use says what a pod gets.
	Use VFUse `tlv:"5"`
	// Group is the device node of the IOMMU group, with VFIO.
	Group string `tlv:"6"`
}

// A VFUse is a way to use a virtual function.
type VFUse uint8

// The uses of a virtual function.
const (
	VFNetdev VFUse = iota
	// VFRDMA is a network interface, and the nodes of its RDMA device.
	VFRDMA
	VFIO
)

// MacvlanParams configure a macvlan interface. It may send as many bits a second as
// the Size of its lease, if that is not zero.
type MacvlanParams struct {
	// Mode is "bridge", "private", "vepa" or "passthru". Empty means "bridge".
	Mode           string `tlv:"1"`
	BroadcastQueue uint32 `tlv:"2"`
	// The bursts are in bits, and zero leaves them to the provider. IngressRate is in bits a second.
	EgressBurst  uint64 `tlv:"3"`
	IngressRate  uint64 `tlv:"4"`
	IngressBurst uint64 `tlv:"5"`
}
