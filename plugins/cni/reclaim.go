package cni

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	reclaimInterval = 5 * time.Second
	reclaimTimeout  = time.Minute
	reclaimsAtOnce  = 8
)

// reclaim ends the attachments whose DEL never came, did not finish, or missed the agent.
func (b *backend) reclaim(ctx context.Context) error {
	due, err := b.handover.Noted()
	all, unread := b.records.all()
	for _, r := range all {
		if gone(r.Netns) && !slices.Contains(due, r.Attachment) {
			due = append(due, r.Attachment)
		}
	}
	var group errgroup.Group
	group.SetLimit(reclaimsAtOnce)
	for _, a := range due {
		group.Go(func() error { return b.undoIf(ctx, a, func(r record) bool { return gone(r.Netns) }) })
	}
	return errors.Join(err, unread, group.Wait(), b.reclaimUnrecorded(ctx))
}

// undoIf ends an attachment that has a note of its DEL, or that is unwanted. It leaves one
// alone while a call for it is running.
func (b *backend) undoIf(ctx context.Context, a agentapi.Attachment, unwanted func(record) bool) error {
	unlockFile, idle := b.handover.TryLock(a)
	if !idle {
		return nil
	}
	defer unlockFile()
	ctx, cancel := context.WithTimeout(ctx, reclaimTimeout)
	defer cancel()
	unlock, err := b.locks.Lock(ctx, key(a))
	if err != nil {
		return err
	}
	defer unlock()

	note, deleted := b.handover.Note(a)
	r, err := b.records.get(a)
	if err != nil || !deleted && (r == nil || !unwanted(*r)) {
		return err
	}
	if err := b.Keeper.Release(ctx, key(a)); err != nil {
		return err
	}
	if r != nil && !note.Done {
		if err := r.returnAddresses(ctx, b.HostRoot); err != nil {
			return err
		}
		b.Log.Info("reclaimed an attachment", "network", a.Network, "container", a.ContainerID, "interface", a.Interface)
	}
	return errors.Join(b.records.remove(a), b.handover.Discard(a))
}

// reclaimUnrecorded goes by the leases' own notes, for those that have no record.
func (b *backend) reclaimUnrecorded(ctx context.Context) (err error) {
	for _, listed := range b.Keeper.List(keyPrefix) {
		unlock, idle := b.locks.TryLock(listed.Key)
		if !idle {
			continue
		}
		var ref host.NetnsRef
		if h, ok := b.Keeper.Get(listed.Key); ok && wire.Unmarshal(h.Note, &ref) == nil && gone(ref) {
			err = errors.Join(err, b.Keeper.Release(ctx, h.Key))
		}
		unlock()
	}
	return err
}

func gone(ref host.NetnsRef) bool {
	netns, err := ref.Open()
	if err == nil {
		netns.Close()
	}
	return errors.Is(err, host.ErrNetnsGone)
}

// collect ends a network's attachments, except those that the runtime still knows.
func (b *backend) collect(ctx context.Context, network string, keep []agentapi.Attachment) error {
	all, err := b.records.all()
	for _, r := range all {
		if r.Attachment.Network == network && !slices.Contains(keep, r.Attachment) {
			err = errors.Join(err, b.undoIf(ctx, r.Attachment, func(record) bool { return true }))
		}
	}
	for _, h := range b.Keeper.List(networkPrefix(network)) {
		if !slices.ContainsFunc(keep, func(a agentapi.Attachment) bool { return key(a) == h.Key }) {
			err = errors.Join(err, b.Keeper.Release(ctx, h.Key))
		}
	}
	return err
}
