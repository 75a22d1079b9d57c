package shim

import (
	"context"
	"errors"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/plugins/pkg/ipam"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/handover"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

// del gives the addresses back only after the interface that has them is out of service.
// Its note has the agent finish whatever it does not, so it needs no answer.
func del(c call) error {
	dir, note := handover.Beside(c.socket), handover.Note{Attachment: c.attachment()}
	unnoted := dir.Leave(note)
	if _, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Del}); err != nil {
		if unnoted != nil || !errors.Is(err, wire.Unavailable) {
			return errors.Join(err, unnoted)
		}
		c.log.Warn("the lease will end when the agent is back, or when it expires", "err", err)
	}
	if err := c.withdraw(); err != nil {
		return err
	}
	if c.conf.IPAM.Type != "" {
		if err := ipam.ExecDel(c.conf.IPAM.Type, c.StdinData); err != nil {
			return ipamError(err)
		}
	}
	note.Done = true
	_ = dir.Leave(note) // Without it, the agent only runs IPAM's DEL once more.
	return nil
}

// altName marks the interface as this attachment's. By the time of a late DEL, its
// name and its namespace's path may be another pod's.
func (c call) altName() string { return "fabricbios-" + handover.Name(c.attachment()) }

// withdraw takes the interface out of service, if the provider has not yet.
func (c call) withdraw() error {
	netns, err := ns.GetNS(c.Netns)
	if err != nil {
		return nil // DEL may come after the namespace has gone.
	}
	defer netns.Close()
	return netns.Do(func(ns.NetNS) error {
		link, err := netlink.LinkByName(c.altName())
		switch {
		case err != nil:
		case link.Type() == "macvlan":
			err = netlink.LinkDel(link)
		default:
			err = netlink.LinkSetDown(link)
		}
		if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone || errors.Is(err, unix.ENODEV) {
			return nil
		}
		return err
	})
}

func gc(c call) error {
	request := agentapi.NetworkRequest{Verb: agentapi.GC}
	for _, a := range c.conf.ValidAttachments {
		request.Keep = append(request.Keep, agentapi.Attachment{Network: c.conf.Name, ContainerID: a.ContainerID, Interface: a.IfName})
	}
	if _, err := c.ask(request); err != nil || c.conf.IPAM.Type == "" {
		return err
	}
	return ipamError(invoke.DelegateGC(context.Background(), c.conf.IPAM.Type, c.StdinData, nil))
}
