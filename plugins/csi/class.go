package csi

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	defaultPool = "default"
	fsType      = "ext4"
)

// A class is the parameters of a StorageClass.
type class struct {
	// provider is empty unless the class ties its volumes to one.
	provider, pool string
	terms          wire.Terms
}

func parseClass(parameters map[string]string) (class, error) {
	keys, values := []string{"pool", "transport", "leaseTTL", "onLoss", "failover"}, map[string]string{}
	for _, given := range slices.Sorted(maps.Keys(parameters)) {
		if strings.HasPrefix(given, "csi.storage.k8s.io/") { // The provisioner's own.
			continue
		}
		i := slices.IndexFunc(keys, func(key string) bool { return strings.EqualFold(key, strings.TrimSpace(given)) })
		if i < 0 {
			return class{}, wire.Errorf(wire.Invalid, "unknown parameter %q; the parameters are %s", given, strings.Join(keys, ", "))
		}
		if _, twice := values[keys[i]]; twice {
			return class{}, wire.Errorf(wire.Invalid, "%s is set twice", keys[i])
		}
		values[keys[i]] = strings.ToLower(strings.TrimSpace(parameters[given]))
	}
	if transport := cmp.Or(values["transport"], "tcp"); transport != "tcp" {
		return class{}, wire.Errorf(wire.Invalid, `transport is %q; this release has only "tcp"`, transport)
	}
	if failover := cmp.Or(values["failover"], "false"); failover != "false" {
		return class{}, wire.Errorf(wire.Invalid, `failover is %q; this release has only "false"`, failover)
	}
	c := class{pool: cmp.Or(values["pool"], defaultPool)}
	if provider, pool, ok := strings.Cut(c.pool, "/"); ok {
		c.provider, c.pool = provider, pool
	}
	if wire.ValidateLabel("pool", c.pool) != nil {
		return class{}, wire.Errorf(wire.Invalid, "pool is %q; want POOL or PROVIDER/POOL, where POOL is letters, digits and hyphens", values["pool"])
	}
	var err error
	c.terms, err = wire.ParseTerms(values["leaseTTL"], values["onLoss"])
	return c, err
}

// context returns the attributes of the PersistentVolume, from which the controller
// takes the terms of each lease.
func (c class) context() map[string]string {
	return map[string]string{"leaseTTL": c.terms.TTL.String(), "onLoss": c.terms.OnLoss.String()}
}

func checkCapabilities(capabilities ...*csi.VolumeCapability) error {
	if len(capabilities) == 0 || capabilities[0] == nil {
		return wire.Errorf(wire.Invalid, "a volume capability is required")
	}
	for _, capability := range capabilities {
		switch mode := capability.GetAccessMode().GetMode(); mode {
		case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY,
			csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
		default:
			return wire.Errorf(wire.Invalid, "access mode is %s; a volume is leased to one node at a time, so want ReadWriteOnce or ReadWriteOncePod", mode)
		}
		if capability.GetMount() == nil {
			return wire.Errorf(wire.Invalid, "volumeMode is Block; this release has only Filesystem")
		}
		if fs := cmp.Or(capability.GetMount().GetFsType(), fsType); !strings.EqualFold(strings.TrimSpace(fs), fsType) {
			return wire.Errorf(wire.Invalid, "fstype is %q; this release has only %q", fs, fsType)
		}
	}
	return nil
}
