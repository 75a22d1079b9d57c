package csi

import (
	"context"
	"errors"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"fabricbios.io/fabricbios/pkg/dataplane/nvmeof"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

const undoTimeout = time.Minute

// stage returns a volume's lease and disk, with the disk mounted at path.
func (s *nodeService) stage(ctx context.Context, want wire.TokenRequest, path string, capability *csi.VolumeCapability) (keeper.Holding, string, error) {
	handle := *want.Volume
	h, held := s.Keeper.Get(key(handle))
	if held && h.Lost == 0 {
		if disk, err := nvmeof.Disk(*h.Binding.NVMe); err == nil {
			// Pods may be using this disk, so a failure here undoes nothing.
			return h, disk, s.mountDisk(ctx, h, disk, path, capability)
		}
	}
	if err := s.detach(ctx, handle, path); err != nil {
		return h, "", err
	}
	h, err := s.Keeper.Acquire(ctx, keeper.Request{Key: key(handle), Want: want})
	if err != nil {
		return h, "", err
	}
	disk, err := nvmeof.Connect(ctx, *h.Binding.NVMe, h.Terms.TTL+h.Terms.Grace)
	if err == nil {
		err = s.mountDisk(ctx, h, disk, path, capability)
	}
	if err != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
		defer cancel()
		return h, "", errors.Join(err, s.unstage(ctx, handle, path))
	}
	return h, disk, nil
}

func (s *nodeService) mountDisk(ctx context.Context, h keeper.Holding, disk, path string, capability *csi.VolumeCapability) error {
	if mounted, err := mountedFrom(path, disk); mounted || err != nil {
		return err
	}
	volume, err := s.Keeper.Volume(ctx, h)
	if err != nil {
		return err
	}
	if !volume.Formatted {
		if err := formatIfBlank(ctx, disk); err != nil {
			return err
		}
		// No pod writes before the mark is on the provider's disk.
		if err := s.Keeper.MarkFormatted(ctx, h); err != nil {
			return err
		}
	}
	return s.mount(disk, path, disk, capability.GetMount().GetMountFlags())
}

// detach removes whatever this node has of a volume, except the lease.
func (s *nodeService) detach(ctx context.Context, handle wire.VolumeHandle, path string) error {
	h, held := s.Keeper.Get(key(handle))
	if held && h.Lost != 0 { // An unmount would wait on I/O that can never complete.
		if err := nvmeof.Disconnect(ctx, h.Binding.NVMe.NQN); err != nil {
			return err
		}
	}
	if held && h.Lost == 0 {
		if err := flush(path); err != nil { // The disk is dead already, and unstaging must still complete.
			s.Log.Warn("cannot flush a volume", "lease", h.ID, "err", err)
		}
	}
	if err := unmount(path); err != nil || !held {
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
