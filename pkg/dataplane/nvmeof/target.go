// Package nvmeof leases volumes over NVMe/TCP: the pools and the kernel target on
// a provider, and the connection on a holder.
package nvmeof

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/google/uuid"

	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/wire"
)

// stallTimeout is how long a cut-off may take before the whole target counts as stuck.
const stallTimeout = 15 * time.Second

// TargetConfig configures NewTarget.
type TargetConfig struct {
	Provider string
	Storage  *Storage
	// Listen is where hosts connect. Its port is also the ID of our port in configfs.
	Listen netip.AddrPort
	// Helper is the command line of a process that calls RunHelper.
	Helper []string
}

// A Target serves the resources volume/POOL/NAME. Each lease has its own
// subsystem, its own host NQN and its own keys. Its intent is its export.
type Target struct{ cfg TargetConfig }

// An export is everything that configfs needs for one lease.
type export struct {
	Binding wire.NVMeBinding `tlv:"1"`
	Image   string           `tlv:"2"`
}

// NewTarget returns a target. It touches configfs only for a lease.
func NewTarget(cfg TargetConfig) *Target { return &Target{cfg} }

// NodeLocal implements lease.Transport.
func (*Target) NodeLocal() bool { return false }

func available() error {
	if _, err := os.Stat(configfs); err != nil {
		return fmt.Errorf("no NVMe target; load nvmet-tcp and mount configfs: %w", err)
	}
	return nil
}

func volumeResource(v wire.Volume) wire.Resource {
	return wire.Resource{ID: v.Name.Resource(), Type: wire.TypeBlock, Capacity: v.Size}
}

// Inventory implements lease.Transport.
func (t *Target) Inventory() ([]wire.Resource, error) {
	var resources []wire.Resource
	for pool := range t.cfg.Storage.dirs {
		names, err := t.cfg.Storage.volumesIn(pool)
		if err != nil {
			resources = append(resources, wire.Resource{ID: wire.KindVolume.Resource(pool), Type: wire.TypeBlock, Unavailable: err.Error()})
		}
		for _, name := range names {
			if v, err := t.cfg.Storage.Stat(name); err == nil { // Otherwise it has just been deleted.
				resources = append(resources, volumeResource(v))
			}
		}
	}
	return resources, available()
}

func (t *Target) volume(id wire.ResourceID) (wire.Volume, error) {
	name, err := wire.ParseVolumeName(id.Name())
	if err != nil {
		return wire.Volume{}, err
	}
	return t.cfg.Storage.Stat(name)
}

// Resolve implements lease.Transport.
func (t *Target) Resolve(id wire.ResourceID) ([]wire.Resource, error) {
	v, err := t.volume(id)
	if err != nil {
		return nil, err
	}
	return []wire.Resource{volumeResource(v)}, nil
}

// Prepare implements lease.Transport.
func (t *Target) Prepare(_ context.Context, l lease.Lease, _ wire.Params) ([]byte, error) {
	v, err := t.volume(l.Resource)
	if err = errors.Join(err, available()); err != nil {
		return nil, err
	}
	path, err := t.cfg.Storage.path(v.Name)
	if err != nil {
		return nil, err
	}
	handle := wire.VolumeHandle{Provider: t.cfg.Provider, Volume: v.Name}
	e := export{Image: path + imageSuffix, Binding: wire.NVMeBinding{
		NQN: subsystemNQN(l.ID), HostNQN: hostNQN(l.ID), HostID: l.ID,
		Transport: wire.NVMeTCP, Address: t.cfg.Listen.Addr().String(), Port: t.cfg.Listen.Port(),
		UUID: uuid.NewSHA1(uuid.NameSpaceURL, []byte("fabricbios://volume/"+handle.String())),
	}}
	rand.Read(e.Binding.HostKey[:])
	rand.Read(e.Binding.ControllerKey[:])
	return wire.Marshal(e)
}

// Bind implements lease.Transport.
func (t *Target) Bind(ctx context.Context, l lease.Lease, _ wire.Params) (wire.Binding, error) {
	var e export
	if err := wire.Unmarshal(l.Intent, &e); err != nil {
		return wire.Binding{}, err
	}
	return wire.Binding{NVMe: &e.Binding}, t.run(ctx, stepExport, l)[0]
}

// Teardown implements lease.Transport.
func (t *Target) Teardown(ctx context.Context, l lease.Lease) error {
	return t.run(ctx, stepRemove, l)[0]
}

// Fence cuts the host off and leaves the subsystem for an operator to look at. If
// that stalls, something holds nvmet's one lock, and no export can be ended.
func (t *Target) Fence(ctx context.Context, l lease.Lease) lease.Isolation {
	ctx, cancel := context.WithTimeout(ctx, stallTimeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- t.run(ctx, stepCutOff, l)[0] }()
	select {
	case err := <-done:
		return lease.Isolation{CutOff: err == nil, WholeKind: err != nil && ctx.Err() != nil}
	case <-ctx.Done():
		return lease.Isolation{WholeKind: true}
	}
}

// Recover checks the exports of this boot, and rebuilds those of an earlier one.
func (t *Target) Recover(ctx context.Context, leases []lease.Lease) map[wire.LeaseID]error {
	batches := map[step][]lease.Lease{}
	for _, l := range leases {
		s := stepCheck
		if l.EarlierBoot {
			s = stepExport
		}
		batches[s] = append(batches[s], l)
	}
	lost := map[wire.LeaseID]error{}
	for s, batch := range batches {
		for i, err := range t.run(ctx, s, batch...) {
			lost[batch[i].ID] = err
		}
	}
	return lost
}
