package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"fabricbios.io/fabricbios/internal/glob"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	maxShares = 64
	// hugePage is the unit of both GPU memory and device DAX.
	hugePage = 2 << 20
	// maxSlice can be zeroed well within the time that a grant may take.
	maxSlice = 32 << 30
)

// Provider is the file of fabricbiosd.
type Provider struct {
	// Pools is nil if the file has no such key, which asks for the default pool.
	Pools       []Pool `json:"pools"`
	PoolReserve Size   `json:"poolReserve"`
	NVMe        struct {
		Address string `json:"address"`
		Port    int    `json:"port"`
	} `json:"nvme"`
	RDMA struct {
		Memory Size `json:"memory"`
	} `json:"rdma"`
	GPU struct {
		DriverRoot string   `json:"driverRoot"`
		Include    []string `json:"include"`
		Exclude    []string `json:"exclude"`
		Shares     int      `json:"shares"`
	} `json:"gpu"`
	GPUDirect struct {
		GPUs   []string `json:"gpus"`
		Memory Size     `json:"memory"`
	} `json:"gpuDirect"`
	CXL struct {
		SliceSize Size `json:"sliceSize"`
	} `json:"cxl"`
}

// A Pool is a directory of volumes.
type Pool struct {
	Name      string `json:"name"`
	Directory string `json:"directory"`
}

// LoadProvider reads a provider's file, or with no path returns the defaults.
func LoadProvider(path string) (Provider, error) {
	p := Provider{PoolReserve: 1 << 30}
	p.NVMe.Port, p.RDMA.Memory = 4420, 1<<30
	p.GPU.DriverRoot, p.GPU.Shares, p.GPUDirect.Memory, p.CXL.SliceSize = "/", 4, 1<<30, 1<<30
	err := load(path, &p)
	return p, err
}

func (p *Provider) validate() error {
	for i, pool := range p.Pools {
		if err := wire.ValidateLabel(fmt.Sprintf("pools[%d].name", i), pool.Name); err != nil {
			return err
		}
		if !filepath.IsAbs(pool.Directory) {
			return fmt.Errorf("pools[%d].directory is %q; want an absolute path", i, pool.Directory)
		}
		// One file under two names could be leased twice.
		clashes := func(other Pool) bool {
			return other.Name == pool.Name || filepath.Clean(other.Directory) == filepath.Clean(pool.Directory)
		}
		if j := slices.IndexFunc(p.Pools[:i], clashes); j >= 0 {
			return fmt.Errorf("pools[%d] has the name or directory of pools[%d]; each pool needs its own", i, j)
		}
	}
	if address, err := netip.ParseAddr(p.NVMe.Address); p.NVMe.Address != "" && (err != nil || address.IsUnspecified() || address.Zone() != "") {
		return fmt.Errorf("nvme.address is %q; want an IP address of this machine", p.NVMe.Address)
	}
	if p.NVMe.Port < 1 || p.NVMe.Port > 65535 {
		return fmt.Errorf("nvme.port is %d; want 1 to 65535", p.NVMe.Port)
	}
	return p.validateDevices()
}

func (p *Provider) validateDevices() error {
	switch size := p.CXL.SliceSize; {
	case !filepath.IsAbs(p.GPU.DriverRoot):
		return fmt.Errorf("gpu.driverRoot is %q; want an absolute path", p.GPU.DriverRoot)
	case p.GPU.Shares < 2 || p.GPU.Shares > maxShares:
		return fmt.Errorf("gpu.shares is %d; want 2 to %d, or --gpu-share-mode exclusive", p.GPU.Shares, maxShares)
	case size == 0 || size > maxSlice || size%hugePage != 0:
		return fmt.Errorf("cxl.sliceSize is %d bytes; want a multiple of 2Mi, up to 32Gi", size)
	}
	return cmp.Or(glob.Validate("gpu.include", p.GPU.Include), glob.Validate("gpu.exclude", p.GPU.Exclude), glob.Validate("gpuDirect.gpus", p.GPUDirect.GPUs))
}
