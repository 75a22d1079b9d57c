package device

import (
	"context"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/pkg/keeper"
	"fabricbios.io/fabricbios/pkg/wire"
)

// vacateTime is short because every container's start waits for it. A slower exit is looked at again.
const vacateTime = 2 * time.Second

// vacate ends the containers in which a pod that is gone had a slice of CXL memory.
// They can outlive its lease, and may still refer to its pages in a way that cannot be
// seen, as from a pipe.
func vacate(ctx context.Context, h keeper.Holding) error {
	if h.Binding.CXL == nil {
		return nil
	}
	var access cgroup.Access
	if err := wire.Unmarshal(h.Note, &access.Pod); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, vacateTime)
	defer cancel()
	return access.Evict(ctx)
}

// checkVacated keeps a slice from its next pod until vacate has succeeded.
func (m *manager) checkVacated(c claim) error {
	if c.device.Kind() != wire.KindCXL {
		return nil
	}
	for _, h := range m.Keeper.List(keyPrefix) {
		if h.Key != c.deviceKey() && strings.HasSuffix(h.Key, "/"+string(c.device)) {
			return wire.Errorf(wire.Held, "%s: the containers of %s have not ended", c.device, h.Pods[0])
		}
	}
	return nil
}
