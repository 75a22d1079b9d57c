package csi

import (
	"cmp"
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"fabricbios.io/fabricbios/pkg/controller"
	"fabricbios.io/fabricbios/pkg/kube"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Storage is Volumes with zones, copies and growth. See controller.Controller.
type Storage interface {
	Volumes
	Provision(context.Context, controller.Order) (wire.VolumeHandle, wire.Volume, error)
	Capacity(context.Context, controller.Site) (free, largest uint64, _ error)
	GrowVolume(ctx context.Context, handle wire.VolumeHandle, size uint64) (wire.Volume, error)
	CreateSnapshot(ctx context.Context, name string, source wire.VolumeHandle) (wire.VolumeHandle, wire.Snapshot, error)
	DeleteSnapshot(context.Context, wire.VolumeHandle) error
}

var _ Storage = (*controller.Controller)(nil)

// storageService adds the calls that need a Storage.
type storageService struct {
	controllerService
	storage Storage
}

func (*storageService) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return controllerCapabilities(
		csi.ControllerServiceCapability_RPC_GET_CAPACITY, csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT, csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
	), nil
}

func zones(topologies ...*csi.Topology) (names []string) {
	for _, t := range topologies {
		if zone, ok := t.GetSegments()[kube.ZoneLabel]; ok {
			names = append(names, zone)
		}
	}
	return names
}

func (s *storageService) GetCapacity(ctx context.Context, r *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	class, err := parseClass(r.GetParameters())
	if err != nil {
		return nil, grpcError(err)
	}
	class.site.Required = zones(r.GetAccessibleTopology())
	free, largest, err := s.storage.Capacity(ctx, class.site)
	return &csi.GetCapacityResponse{AvailableCapacity: int64(free), MaximumVolumeSize: wrapperspb.Int64(int64(largest / sizeUnit * sizeUnit))}, grpcError(err)
}

func (s *storageService) ControllerExpandVolume(ctx context.Context, r *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	handle, handleErr := parseHandle(r.GetVolumeId())
	size, sizeErr := chooseSize(r.GetCapacityRange(), minSize, minSize)
	if r.GetCapacityRange() == nil {
		sizeErr = required("capacity_range", "")
	}
	if err := cmp.Or(required("volume_id", r.GetVolumeId()), sizeErr, handleErr); err != nil {
		return nil, grpcError(err)
	}
	// Even a raw device needs its node to look at it again.
	reply := &csi.ControllerExpandVolumeResponse{NodeExpansionRequired: true}
	return reply, exclusively(&s.locks, handle.Volume.Name, func() error {
		volume, err := s.storage.GrowVolume(ctx, handle, size)
		reply.CapacityBytes = int64(volume.Size)
		return err
	})
}
