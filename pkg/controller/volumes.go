package controller

import (
	"context"
	"errors"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A volume's provider is recorded in a ConfigMap before the volume is made, so that
// a retry or another controller cannot make a second one elsewhere.
const (
	placementPrefix = "volume-"
	placementKey    = "handle"
)

// CreateVolume makes a volume, or returns the one of that name. With no provider in
// the handle, it picks the one with the most room in the pool.
func (c *Controller) CreateVolume(ctx context.Context, want wire.VolumeHandle, size uint64) (wire.VolumeHandle, wire.Volume, error) {
	handle, err := c.place(ctx, want, size)
	if err != nil {
		return handle, wire.Volume{}, err
	}
	if handle.Volume != want.Volume || want.Provider != "" && handle.Provider != want.Provider {
		return handle, wire.Volume{}, wire.Errorf(wire.Conflict, "volume %q exists as %s", want.Volume.Name, handle)
	}
	provider, err := c.directory.provider(ctx, handle.Provider)
	if err != nil {
		return handle, wire.Volume{}, err
	}
	volume, err := control.Call(ctx, c.client, control.ProviderPeer(provider), wire.VolumeCreate, wire.Volume{Name: handle.Volume, Size: size})
	if errors.Is(err, wire.Exhausted) { // The provider has made nothing, so another may be tried.
		err = errors.Join(err, c.unplace(ctx, handle))
	}
	return handle, volume, err
}

// DeleteVolume destroys a volume that is not leased.
func (c *Controller) DeleteVolume(ctx context.Context, handle wire.VolumeHandle) error {
	provider, err := c.directory.provider(ctx, handle.Provider)
	if err != nil {
		return err
	}
	if _, err := control.Call(ctx, c.client, control.ProviderPeer(provider), wire.VolumeDelete, handle.Volume); err != nil {
		return err
	}
	return c.unplace(ctx, handle)
}

// HasVolume reports whether a volume was made here or has a PersistentVolume.
func (c *Controller) HasVolume(ctx context.Context, handle wire.VolumeHandle) (bool, error) {
	if _, err := c.persistentVolume(handle); err == nil {
		return true, nil
	}
	placed, err := c.placement(ctx, handle.Volume.Name)
	if errors.Is(err, wire.NotFound) {
		return false, nil
	}
	return placed == handle, err
}

func (c *Controller) placement(ctx context.Context, name string) (wire.VolumeHandle, error) {
	record, err := c.cfg.Kube.CoreV1().ConfigMaps(c.cfg.Namespace).Get(ctx, placementPrefix+name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return wire.VolumeHandle{}, wire.NotFound
	}
	if err != nil {
		return wire.VolumeHandle{}, wire.Errorf(wire.Unavailable, "read the volume's placement: %w", err)
	}
	return wire.ParseVolumeHandle(record.Data[placementKey])
}

func (c *Controller) place(ctx context.Context, want wire.VolumeHandle, size uint64) (wire.VolumeHandle, error) {
	if handle, err := c.placement(ctx, want.Volume.Name); !errors.Is(err, wire.NotFound) {
		return handle, err
	}
	announcements, err := c.directory.heardWithin(ctx, staleAfter)
	if err == nil {
		want.Provider, err = roomiest(announcements, want, size)
	}
	if err != nil {
		return want, err
	}
	_, err = c.cfg.Kube.CoreV1().ConfigMaps(c.cfg.Namespace).Create(ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: placementPrefix + want.Volume.Name, Labels: map[string]string{"fabricbios.io/placement": "volume"}},
		Data:       map[string]string{placementKey: want.String()},
	}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return c.placement(ctx, want.Volume.Name)
	}
	if err != nil {
		return want, wire.Errorf(wire.Unavailable, "record the volume's placement: %w", err)
	}
	return want, nil
}

func (c *Controller) unplace(ctx context.Context, handle wire.VolumeHandle) error {
	err := c.cfg.Kube.CoreV1().ConfigMaps(c.cfg.Namespace).Delete(ctx, placementPrefix+handle.Volume.Name, metav1.DeleteOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return wire.Errorf(wire.Unavailable, "remove the volume's placement: %w", err)
	}
	return nil
}

func roomiest(announcements []wire.Announcement, want wire.VolumeHandle, size uint64) (string, error) {
	var best string
	var most uint64
	var offered []string
	for _, a := range announcements {
		// The kind itself is listed only when the whole target is missing or fenced.
		if slices.ContainsFunc(a.Resources, func(r wire.Resource) bool { return r.ID == wire.KindVolume.Resource() }) {
			continue
		}
		for _, pool := range a.Pools {
			offered = append(offered, a.Provider.Name+"/"+pool.Name)
			if pool.Name == want.Volume.Pool && (want.Provider == "" || want.Provider == a.Provider.Name) && (best == "" || pool.Free > most) {
				best, most = a.Provider.Name, pool.Free
			}
		}
	}
	switch {
	case best == "":
		return "", wire.Errorf(wire.NotFound, "pool: no provider that can export volumes offers %q; the pools on offer are %q",
			path.Join(want.Provider, want.Volume.Pool), offered[:min(len(offered), 20)])
	case most < size:
		return "", wire.Errorf(wire.Exhausted, "pool %q has at most %d bytes free, and the volume needs %d", want.Volume.Pool, most, size)
	}
	return best, nil
}
