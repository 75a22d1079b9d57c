package csi

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"fabricbios.io/fabricbios/internal/keylock"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	sizeUnit    = 1 << 20
	minSize     = 16 << 20 // Below this, ext4 with 4 KiB blocks has no room for a journal.
	defaultSize = 1 << 30
	maxSize     = 1 << 60
)

// Volumes makes and destroys volumes on providers. See controller.Controller.
type Volumes interface {
	CreateVolume(ctx context.Context, want wire.VolumeHandle, size uint64) (wire.VolumeHandle, wire.Volume, error)
	DeleteVolume(context.Context, wire.VolumeHandle) error
	HasVolume(context.Context, wire.VolumeHandle) (bool, error)
}

// RegisterController adds the controller service to a server.
func RegisterController(server *grpc.Server, volumes Volumes, version string) {
	csi.RegisterIdentityServer(server, identityService{version: version})
	csi.RegisterControllerServer(server, &controllerService{volumes: volumes})
}

type controllerService struct {
	csi.UnimplementedControllerServer
	volumes Volumes
	locks   keylock.Locks
}

// exclusively runs fn unless another call is at work on the volume.
func exclusively(locks *keylock.Locks, volume string, fn func() error) error {
	unlock, ok := locks.TryLock(volume)
	if !ok {
		return status.Errorf(codes.Aborted, "another operation on volume %s is in progress", volume)
	}
	defer unlock()
	return grpcError(fn())
}

func (*controllerService) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := new(csi.ControllerGetCapabilitiesResponse)
	for _, rpc := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME, csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: rpc}},
		})
	}
	return reply, nil
}

func (s *controllerService) CreateVolume(ctx context.Context, r *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	class, classErr := parseClass(r.GetParameters())
	size, sizeErr := chooseSize(r.GetCapacityRange())
	if err := cmp.Or(required("name", r.GetName()), checkCapabilities(r.GetVolumeCapabilities()...), classErr, sizeErr); err != nil {
		return nil, grpcError(err)
	}
	if r.GetVolumeContentSource() != nil {
		return nil, status.Error(codes.InvalidArgument, "dataSource is set; this release makes only empty volumes")
	}
	handle := wire.VolumeHandle{Provider: class.provider, Volume: wire.VolumeName{Pool: class.pool, Name: safeName(r.GetName())}}
	var volume wire.Volume
	err := exclusively(&s.locks, handle.Volume.Name, func() (err error) {
		handle, volume, err = s.volumes.CreateVolume(ctx, handle, size)
		if errors.Is(err, wire.NotFound) { // CSI keeps that code for a missing source, and this is the class's pool.
			return status.Error(codes.InvalidArgument, err.Error())
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if limit := r.GetCapacityRange().GetLimitBytes(); int64(volume.Size) < r.GetCapacityRange().GetRequiredBytes() || limit > 0 && int64(volume.Size) > limit {
		return nil, status.Errorf(codes.AlreadyExists, "volume %q exists with %d bytes", r.GetName(), volume.Size)
	}
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: handle.String(), CapacityBytes: int64(volume.Size), VolumeContext: class.context()}}, nil
}

// safeName keeps the provisioner's names, and hashes any other that CSI allows.
func safeName(name string) string {
	if wire.ValidateLabel("name", name) == nil {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return "sha256-" + hex.EncodeToString(sum[:24])
}

func chooseSize(r *csi.CapacityRange) (uint64, error) {
	want, limit := r.GetRequiredBytes(), cmp.Or(r.GetLimitBytes(), maxSize)
	if want == 0 {
		want = min(defaultSize, limit/sizeUnit*sizeUnit)
	}
	size := max(minSize, (min(want, maxSize)+sizeUnit-1)/sizeUnit*sizeUnit)
	if want < 0 || want > maxSize || size > limit {
		return 0, status.Errorf(codes.OutOfRange, "no size from %d to %d bytes is a whole number of MiB, 16 or more", want, limit)
	}
	return uint64(size), nil
}

func (s *controllerService) DeleteVolume(ctx context.Context, r *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if err := required("volume_id", r.GetVolumeId()); err != nil {
		return nil, grpcError(err)
	}
	var err error
	if handle, malformed := wire.ParseVolumeHandle(r.GetVolumeId()); malformed == nil { // Otherwise no such volume can exist.
		err = exclusively(&s.locks, handle.Volume.Name, func() error { return s.volumes.DeleteVolume(ctx, handle) })
	}
	return &csi.DeleteVolumeResponse{}, err
}

func (s *controllerService) ValidateVolumeCapabilities(ctx context.Context, r *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if r.GetVolumeId() == "" || len(r.GetVolumeCapabilities()) == 0 {
		return nil, status.Error(codes.InvalidArgument, "volume_id and volume_capabilities are required")
	}
	handle, err := parseHandle(r.GetVolumeId())
	if err != nil {
		return nil, grpcError(err)
	}
	if exists, err := s.volumes.HasVolume(ctx, handle); !exists {
		return nil, grpcError(cmp.Or(err, wire.Errorf(wire.NotFound, "no volume %s", handle)))
	}
	reply := new(csi.ValidateVolumeCapabilitiesResponse)
	if refusal := checkCapabilities(r.GetVolumeCapabilities()...); refusal != nil {
		reply.Message = refusal.Error()
	} else {
		reply.Confirmed = &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: r.GetVolumeCapabilities()}
	}
	return reply, nil
}

func parseHandle(id string) (wire.VolumeHandle, error) {
	handle, err := wire.ParseVolumeHandle(id)
	if err != nil {
		return handle, wire.Errorf(wire.NotFound, "%q is not the ID of a volume, which is PROVIDER/POOL/NAME", id)
	}
	return handle, nil
}
