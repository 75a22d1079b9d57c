package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"fabricbios.io/fabricbios/internal/glob"
	"fabricbios.io/fabricbios/internal/strict"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	resourcePrefix    = "fabricbios.io/"
	defaultRegionSize = 64 << 20
	defaultPerNode    = 64
	maxPerNode        = 1024
)

// A Class is an extended resource that pods can ask for.
type Class struct {
	// Resource is its full name, such as fabricbios.io/rdma.
	Resource string
	// Kind is that of the device on the pod's node.
	Kind  wire.Kind
	Terms wire.Terms

	// The rest is for RDMA alone. PerNode is how many units each node offers.
	PerNode int
	// Region is the kind of memory that comes with a unit, if any does.
	Region      wire.Kind
	Pool, Ports []string
}

type classFile struct {
	RDMA []rdmaClass `json:"rdma"`
	GPU  localClass  `json:"gpu"`
	CXL  localClass  `json:"cxl"`
	VF   localClass  `json:"vf"`
}

type localClass struct {
	LeaseTTL strict.Text `json:"leaseTTL"`
	OnLoss   string      `json:"onLoss"`
}

type rdmaClass struct {
	Name       string      `json:"name"`
	Memory     string      `json:"memory"`
	RegionSize *Size       `json:"regionSize"`
	Pool       []string    `json:"pool"`
	Ports      []string    `json:"ports"`
	PerNode    *int        `json:"perNode"`
	LeaseTTL   strict.Text `json:"leaseTTL"`
	OnLoss     string      `json:"onLoss"`
}

// LoadClasses reads the file that the agents and the controller share, or with no
// path returns the default classes.
func LoadClasses(path string) ([]Class, error) {
	file := classFile{RDMA: []rdmaClass{{Name: "rdma"}}}
	if err := load(path, &file); err != nil {
		return nil, err
	}
	return file.classes()
}

func (f *classFile) validate() error {
	_, err := f.classes()
	return err
}

func (f *classFile) classes() ([]Class, error) {
	var classes []Class
	taken := func(resource string) bool {
		return slices.ContainsFunc(classes, func(other Class) bool { return other.Resource == resource })
	}
	for i, c := range f.RDMA {
		class, err := c.class()
		if err == nil && taken(class.Resource) {
			err = fmt.Errorf("name %q is taken by an earlier class", c.Name)
		}
		if err != nil {
			return nil, fmt.Errorf("rdma[%d]: %w", i, err)
		}
		classes = append(classes, class)
	}
	for i, c := range []localClass{f.GPU, f.CXL, f.VF} {
		kind := []wire.Kind{wire.KindGPU, wire.KindCXL, wire.KindVF}[i]
		terms, err := wire.ParseTerms(string(c.LeaseTTL), c.OnLoss)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", kind, err)
		}
		if resource := resourcePrefix + string(kind); !taken(resource) { // An RDMA class may have any name.
			classes = append(classes, Class{Resource: resource, Kind: kind, Terms: terms})
		}
	}
	return classes, nil
}

func (c rdmaClass) class() (Class, error) {
	name := strings.TrimPrefix(c.Name, resourcePrefix)
	terms, err := wire.ParseTerms(string(c.LeaseTTL), c.OnLoss)
	if err = cmp.Or(wire.ValidateLabel("name", name), err, glob.Validate("pool", c.Pool), glob.Validate("ports", c.Ports)); err != nil {
		return Class{}, err
	}
	class := Class{Resource: resourcePrefix + name, Kind: wire.KindNIC, Terms: terms, PerNode: *cmp.Or(c.PerNode, new(defaultPerNode)), Pool: c.Pool, Ports: c.Ports}
	if class.PerNode < 1 || class.PerNode > maxPerNode {
		return Class{}, fmt.Errorf("perNode is %d; want 1 to %d", class.PerNode, maxPerNode)
	}
	class.Region, class.Terms.Size, err = c.region()
	return class, err
}

func (c rdmaClass) region() (wire.Kind, uint64, error) {
	size := uint64(*cmp.Or(c.RegionSize, new(Size(defaultRegionSize))))
	switch memory := strings.ToLower(strings.TrimSpace(c.Memory)); {
	case memory == "none" && (c.RegionSize != nil || c.Pool != nil):
		return "", 0, errors.New("memory is none, so there is no region to have a regionSize or a pool")
	case memory == "none":
		return "", 0, nil
	case size < 4096:
		return "", 0, fmt.Errorf("regionSize is %d bytes; want 4Ki or more, or memory: none", size)
	case memory == "" || memory == "host":
		return wire.KindRDMA, size, nil
	case memory != "gpu":
		return "", 0, fmt.Errorf(`memory is %q; want "host", "gpu" or "none"`, c.Memory)
	case size%hugePage != 0:
		return "", 0, fmt.Errorf("regionSize is %d bytes; GPU memory wants a multiple of 2Mi", size)
	default:
		return wire.KindGPUDirect, size, nil
	}
}
