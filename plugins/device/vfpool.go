package device

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/pkg/wire"
)

const resourcePrefix = "fabricbios.io/"

// class returns that of a resource. One that is not configured is a pool of VFs.
func (m *manager) class(resource string) Class {
	if class, ok := m.Classes[resource]; ok {
		return class
	}
	for _, class := range m.Classes {
		if class.Kind == wire.KindVF {
			return class
		}
	}
	terms, _ := wire.ParseTerms("", "") // The defaults are valid.
	return Class{Kind: wire.KindVF, Terms: terms}
}

// servePools starts a plugin for each pool of VFs that the provider comes to list.
func (m *manager) servePools(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for seen := map[string]bool{}; ; {
		s := m.stock.Load()
		for _, r := range s.resources {
			if r.VF == nil || !r.VF.Advertised || seen[r.VF.Pool] {
				continue
			}
			seen[r.VF.Pool] = true
			resource := resourcePrefix + r.VF.Pool
			if class, served := m.Classes[resource]; !served {
				group.Go(func() error {
					return m.Kubelet.ServeDevicePlugin(ctx, resource, &plugin{manager: m, resource: resource})
				})
			} else if class.Kind != wire.KindVF {
				m.Log.Error("a pool of VFs is not advertised, because a class has its name", "resource", resource)
			}
		}
		select {
		case <-ctx.Done():
			return group.Wait()
		case <-s.outdated:
		}
	}
}

// vfUnits go by their PCI addresses, which Multus passes to the CNI plugin as deviceID.
func (s *stock) vfUnits(pool string, canCutOff bool) (units []unit, why error) {
	if s.resources == nil {
		return nil, errNotListed
	}
	for _, r := range s.resources {
		if r.ID == wire.KindVF.Resource() {
			why = errors.Join(why, unfitness(r))
		}
		if r.VF == nil || !r.VF.Advertised || r.VF.Pool != pool {
			continue
		}
		unfit := unfitness(r)
		switch {
		case unfit != nil:
		case !r.VF.Carrier:
			unfit = fmt.Errorf("%s: its NIC has no carrier", r.ID)
		case r.VF.Use == wire.VFIO && !canCutOff:
			unfit = errNoCgroups
		}
		why = errors.Join(why, unfit)
		units = append(units, unit{id: r.ID.Name(), healthy: unfit == nil, device: r.ID, place: r.Device, vf: r.VF})
	}
	if len(units) == 0 && why == nil {
		why = fmt.Errorf("the provider's vfPools advertise no VF as %q", pool)
	}
	return units, why
}

// describeVFs keeps a file for each unit, as version 1.1.0 of the Device Information Specification has it.
func (p *plugin) describeVFs(units []unit) error {
	if p.DeviceInfoDir == "" || p.class(p.resource).Kind != wire.KindVF || p.stock.Load().resources == nil {
		return nil
	}
	prefix, current := strings.ReplaceAll(p.resource, "/", "-")+"-", map[string]bool{}
	err := os.MkdirAll(p.DeviceInfoDir, 0o755)
	for _, u := range units {
		name := prefix + u.id + "-device.json"
		data, failed := json.Marshal(map[string]any{"type": "pci", "version": "1.1.0", "pci": map[string]string{"pci-address": u.id, "pf-pci-address": u.vf.PF.String()}})
		current[name], err = true, errors.Join(err, failed, atomicfile.Write(filepath.Join(p.DeviceInfoDir, name), data, 0o444))
	}
	all, unlisted := fs.Glob(os.DirFS(p.DeviceInfoDir), prefix+"????:??:??.?-device.json")
	for _, name := range all {
		if !current[name] {
			err = errors.Join(err, os.Remove(filepath.Join(p.DeviceInfoDir, name)))
		}
	}
	return errors.Join(err, unlisted)
}
