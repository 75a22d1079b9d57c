package csi

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fabricbios.io/fabricbios/pkg/dataplane/nvmeof"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

const undoTimeout = time.Minute

// A staging is how a volume is to be on this node.
type staging struct {
	access
	path string
	nvme wire.NVMeParams
}

// A stagingRequest is one to stage or to publish.
type stagingRequest interface {
	GetStagingTargetPath() string
	GetVolumeCapability() *csi.VolumeCapability
	GetVolumeContext() map[string]string
}

func parseStaging(r stagingRequest) (staging, error) {
	a, accessErr := parseAccess(r.GetVolumeCapability())
	class, classErr := parseContext(r.GetVolumeContext())
	return staging{a, r.GetStagingTargetPath(), class.nvme}, cmp.Or(required("staging_target_path", r.GetStagingTargetPath()), accessErr, classErr)
}

// stage returns a volume's lease and disk, with its filesystem, if it is to have one, mounted.
func (s *nodeService) stage(ctx context.Context, want wire.TokenRequest, how staging) (keeper.Holding, string, error) {
	handle := *want.Volume
	h, held := s.Keeper.Get(key(handle))
	if held && h.Lost == 0 {
		if disk, err := nvmeof.Disk(*h.Binding.NVMe); err == nil {
			// Pods may be using this disk, so a failure here undoes nothing.
			return h, disk, s.prepare(ctx, h, disk, how)
		}
	}
	if err := s.detach(ctx, handle, how.path); err != nil {
		return h, "", err
	}
	h, err := s.Keeper.Acquire(ctx, keeper.Request{Key: key(handle), Want: want, Params: wire.Params{NVMe: &how.nvme}})
	if err != nil {
		return h, "", err
	}
	disk, err := connect(ctx, h, how.nvme)
	if err == nil {
		err = s.prepare(ctx, h, disk, how)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer cancel()
		return h, "", errors.Join(err, s.unstage(ctx, handle, how.path))
	}
	return h, disk, nil
}

func connect(ctx context.Context, h keeper.Holding, want wire.NVMeParams) (string, error) {
	if h.Binding.NVMe.Params() != want { // It has skipped a TLV that it does not know.
		return "", wire.Errorf(wire.Unsupported, "provider %s has only plain TCP; upgrade it", h.Provider.Name)
	}
	return nvmeof.Connect(ctx, *h.Binding.NVMe, h.Terms.TTL+h.Terms.Grace)
}

func (s *nodeService) prepare(ctx context.Context, h keeper.Holding, disk string, how staging) error {
	if mounted, err := mountedFrom(how.path, disk); mounted || err != nil {
		return err
	}
	volume, err := s.Keeper.Volume(ctx, h)
	if err == nil && !volume.Formatted && how.fs != nil {
		err = formatIfBlank(ctx, disk, how.fs)
	}
	if err == nil && !volume.Formatted { // No pod writes before the mark is on the provider's disk.
		err = s.Keeper.MarkFormatted(ctx, h)
	}
	if err != nil || how.fs == nil {
		return err
	}
	if err := s.mount(disk, how.path, disk, how.fs, slices.Concat(how.fs.options, how.flags)); err != nil {
		return err
	}
	// A copy may be larger than its source. Its data is within reach even if this fails.
	if volume.Formatted && !slices.Contains(how.flags, "ro") {
		if err := run(ctx, how.fs.grow(disk, how.path)); err != nil {
			s.Log.Warn("cannot grow a filesystem to the size of its volume", "lease", h.ID, "err", err)
		}
	}
	return nil
}

// detach removes whatever this node has of a volume, except the lease.
func (s *nodeService) detach(ctx context.Context, handle wire.VolumeHandle, path string) error {
	h, held := s.Keeper.Get(key(handle))
	if !held {
		return unmount(path)
	}
	if h.Lost != 0 { // An unmount would wait on I/O that can never complete.
		if err := nvmeof.Disconnect(ctx, h.Binding.NVMe.NQN); err != nil {
			return err
		}
	} else if disk, err := nvmeof.Disk(*h.Binding.NVMe); err == nil {
		if err := flush(path, disk); err != nil { // The disk is dead already, and unstaging must still complete.
			s.Log.Warn("cannot flush a volume", "lease", h.ID, "err", err)
		}
	}
	if err := unmount(path); err != nil {
		return err
	}
	return nvmeof.Disconnect(ctx, h.Binding.NVMe.NQN)
}

func (s *nodeService) unstage(ctx context.Context, handle wire.VolumeHandle, path string) error {
	if err := s.detach(ctx, handle, path); err != nil {
		return err
	}
	return s.Keeper.Release(ctx, key(handle))
}
