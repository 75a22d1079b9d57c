package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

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
	Terms    wire.Terms
	// PerNode is how many units each node offers.
	PerNode int
}

type classFile struct {
	RDMA []rdmaClass `json:"rdma"`
}

type rdmaClass struct {
	Name       string      `json:"name"`
	RegionSize *Size       `json:"regionSize"`
	PerNode    *int        `json:"perNode"`
	LeaseTTL   strict.Text `json:"leaseTTL"`
	OnLoss     string      `json:"onLoss"`
}

// LoadClasses reads the file that the agents and the controller share, or with no
// path returns the default class.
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
	for i, c := range f.RDMA {
		class, err := c.class()
		if err == nil && slices.ContainsFunc(classes, func(other Class) bool { return other.Resource == class.Resource }) {
			err = fmt.Errorf("name %q is taken by an earlier class", c.Name)
		}
		if err != nil {
			return nil, fmt.Errorf("rdma[%d]: %w", i, err)
		}
		classes = append(classes, class)
	}
	return classes, nil
}

func (c rdmaClass) class() (Class, error) {
	name := strings.TrimPrefix(c.Name, resourcePrefix)
	if err := wire.ValidateLabel("name", name); err != nil {
		return Class{}, err
	}
	terms, err := wire.ParseTerms(string(c.LeaseTTL), c.OnLoss)
	if err != nil {
		return Class{}, err
	}
	size, perNode := *cmp.Or(c.RegionSize, new(Size(defaultRegionSize))), *cmp.Or(c.PerNode, new(defaultPerNode))
	if size < 4096 {
		return Class{}, fmt.Errorf("regionSize is %d bytes; want 4Ki or more", size)
	}
	if perNode < 1 || perNode > maxPerNode {
		return Class{}, fmt.Errorf("perNode is %d; want 1 to %d", perNode, maxPerNode)
	}
	terms.Size = uint64(size)
	return Class{Resource: resourcePrefix + name, Terms: terms, PerNode: perNode}, nil
}
