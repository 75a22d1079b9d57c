package macvlan

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/lease"
)

// A pod that stacks new links as fast as they go is fenced after this many sweeps.
const maxSweeps = 8

// Teardown deletes the interface and all that came of it. A namespace that is gone took its links with it.
func (t Transport) Teardown(_ context.Context, l lease.Lease) error {
	own, err := read(l)
	if err != nil {
		return err
	}
	t.forget(own)
	pod, err := own.openPod()
	if errors.Is(err, host.ErrNetnsGone) {
		return nil
	}
	if err != nil {
		return err
	}
	defer pod.Close()
	deleted, err := t.sweep(pod, own)
	if err != nil || deleted || l.Binding.Link == nil {
		return err
	}
	return errors.Join(own.deleteMoved(pod), t.checkWithdrawn(own))
}

// sweep deletes until a look finds nothing, and reports whether the lease's own link was among what it deleted.
func (t Transport) sweep(pod *host.Netns, own tenancy) (deleted bool, _ error) {
	for sweeps := 0; ; sweeps++ {
		links, err := pod.Links()
		links = slices.DeleteFunc(links, func(link netlink.Link) bool {
			return !own.owns(link) && !t.isStray(link, own) && link.Attrs().Name != shaperName(own.ID)
		})
		if err != nil || len(links) == 0 {
			return deleted, err
		}
		if sweeps == maxSweeps {
			return deleted, fmt.Errorf("the pod still has %s after %d deletions", links[0].Attrs().Name, sweeps)
		}
		for _, link := range links {
			err := pod.LinkDel(link)
			if err != nil && !errors.Is(err, unix.ENODEV) {
				return deleted, fmt.Errorf("delete %s: %w", link.Attrs().Name, err)
			}
			deleted = deleted || err == nil && own.owns(link)
		}
	}
}

// deleteMoved looks for the link where the pod may have moved it. It keeps its index if that is free there.
func (t tenancy) deleteMoved(pod *host.Netns) error {
	return pod.DeleteInPeers(func(link netlink.Link) bool {
		sameMAC := bytes.Equal(link.Attrs().HardwareAddr, t.Binding.Link.MAC[:])
		return t.sharesLower(link) && (t.owns(link) || sameMAC)
	})
}

// checkWithdrawn fails if the parent still receives for the lease's address, as it does for each macvlan that is up.
func (t Transport) checkWithdrawn(own tenancy) error {
	mac := own.Binding.Link.MAC
	reused := func(other tenancy) bool { return other.Binding.Link != nil && other.Binding.Link.MAC == mac }
	if own.Lower == 0 || t.any(reused) {
		return nil
	}
	entries, err := netlink.NeighList(int(own.Lower), unix.AF_BRIDGE)
	if slices.ContainsFunc(entries, func(n netlink.Neigh) bool {
		return n.Flags&netlink.NTF_SELF != 0 && bytes.Equal(n.HardwareAddr, mac[:])
	}) {
		return fmt.Errorf("the pod moved its interface out of reach: the parent still receives for %x", mac)
	}
	return err
}

// Fence can only try again: a pod may bring up a link that was merely set down.
func (t Transport) Fence(ctx context.Context, l lease.Lease) lease.Isolation {
	return lease.Isolation{CutOff: t.Teardown(ctx, l) == nil}
}
