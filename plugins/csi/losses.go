package csi

import (
	"context"
	"strings"
	"time"

	"fabricbios.io/fabricbios/pkg/dataplane/nvmeof"
	"fabricbios.io/fabricbios/pkg/wire"
)

const patrolInterval = 10 * time.Second

// patrol keeps a volume's lease and its connection from outliving each other, until ctx ends.
func (s *nodeService) patrol(ctx context.Context) {
	ticker := time.NewTicker(patrolInterval)
	defer ticker.Stop()
	var suspects map[wire.LeaseID]bool
	for losses := s.Keeper.Losses(); ctx.Err() == nil; {
		s.disconnectLost(ctx)
		select {
		case <-ctx.Done():
		case <-losses:
		case <-ticker.C:
			suspects = s.abandonDetached(suspects)
		}
	}
}

// disconnectLost is what makes a pod's I/O fail, rather than hang, when its lease
// is lost and the provider cannot be reached.
func (s *nodeService) disconnectLost(ctx context.Context) {
	for _, h := range s.Keeper.List(keyPrefix) {
		if h.Lost == 0 {
			continue
		}
		if err := nvmeof.Disconnect(ctx, h.Binding.NVMe.NQN); err != nil {
			s.Log.Warn("cannot disconnect a volume whose lease is lost", "lease", h.ID, "err", err)
		}
	}
}

// abandonDetached gives up each lease whose controller the kernel has given up, as
// when renewals get through and data does not. Its mounts are dead for good, and the
// loss has its pods replaced. It takes two looks in a row, outside any staging.
func (s *nodeService) abandonDetached(suspects map[wire.LeaseID]bool) map[wire.LeaseID]bool {
	attached, detached := nvmeof.Attached(), map[wire.LeaseID]bool{}
	for _, h := range s.Keeper.List(keyPrefix) {
		if h.Lost != 0 || attached[h.Binding.NVMe.NQN] {
			continue
		}
		unlock, idle := s.locks.TryLock(strings.TrimPrefix(h.Key, keyPrefix))
		if !idle {
			continue
		}
		if detached[h.ID] = !nvmeof.Attached()[h.Binding.NVMe.NQN]; detached[h.ID] && suspects[h.ID] {
			s.Log.Warn("the kernel has dropped a volume's connection; giving its lease up", "lease", h.ID)
			s.Keeper.Abandon(h)
		}
		unlock()
	}
	return detached
}
