package keeper

import (
	"context"
	"slices"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	freeTimeout = 30 * time.Second
	freeRetry   = 2 * time.Second
	// A token outlives its request by at most this, so no grant can come later.
	tokenHorizon = 15 * time.Minute
)

// Release gives back the lease under a key, if there is one. It returns once the
// provider has confirmed the teardown or, if the provider does not answer, once the
// release is on disk to be retried. The lease is not renewed again either way.
func (k *Keeper) Release(ctx context.Context, key string) error {
	unlock, err := k.keys.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	return k.release(ctx, key)
}

func (k *Keeper) release(ctx context.Context, key string) error {
	k.mu.Lock()
	e, ok := k.byKey[key]
	k.mu.Unlock()
	if !ok {
		return nil
	}
	stored := k.update(e, func() { k.disown(e) })
	if err := k.free(ctx, e); err != nil {
		k.cfg.Log.Warn("cannot free a lease now; it will be retried, or expire", "key", key, "err", err)
		k.mu.Lock()
		defer k.mu.Unlock()
		k.freeInBackground(e)
		return stored
	}
	k.cfg.Log.Info("lease released", "lease", e.Holding.ID, "key", key)
	return nil
}

// disown takes an entry from its integration. The caller holds mu.
func (k *Keeper) disown(e *entry) {
	k.stopHolding(e)
	delete(k.byKey, e.Holding.Key)
	e.Holding.Key, e.Owed = "", true
	k.save(e)
}

func (k *Keeper) free(ctx context.Context, e *entry) error {
	k.mu.Lock()
	request := wire.FreeRequest{Lease: e.Holding.ID, Token: e.Token, Lost: e.Holding.Lost == wire.ReasonExpired}
	k.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, freeTimeout)
	defer cancel()
	err := k.network.free(ctx, e.Holding.Provider, request)
	if !slices.Contains([]wire.Status{wire.OK, wire.NotFound, wire.TokenExpired}, wire.StatusOf(err)) {
		return err
	}
	k.settle(e)
	return nil
}

// settle notes that nothing is owed. Losing that write only repeats the LEASE_FREE.
func (k *Keeper) settle(e *entry) {
	k.mu.Lock()
	defer k.mu.Unlock()
	e.Owed = false
	k.save(e)
}

// freeInBackground retries until the provider answers, or must have expired the
// lease by itself. The caller holds mu.
func (k *Keeper) freeInBackground(e *entry) {
	patience := tokenHorizon + e.Holding.Terms.TTL + e.Holding.Terms.Grace
	k.spawn(func() {
		ctx, cancel := context.WithTimeout(k.ctx, patience)
		defer cancel()
		if err := pace.Poll(ctx, freeRetry, func() error { return k.free(ctx, e) }); err != nil && k.ctx.Err() == nil {
			k.cfg.Log.Warn("gave up freeing a lease; its provider will expire it", "lease", e.Holding.ID, "err", err)
			k.settle(e)
		}
	})
}
