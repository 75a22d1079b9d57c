package shim

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ipam"
	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/pkg/agentapi"
)

// verify is CHECK. It confirms the lease, and the interface and the addresses that ADD reported.
func verify(c call) error {
	link, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Check})
	if err != nil {
		return err
	}
	if c.conf.PrevResult == nil {
		return types.NewError(types.ErrInvalidNetworkConfig, "CHECK needs prevResult", "")
	}
	result, err := current.NewResultFromResult(c.conf.PrevResult)
	if err == nil && !link.VFIO {
		err = ns.WithNetNSPath(c.Netns, func(ns.NetNS) error { return c.checkInterface(link, result) })
	}
	if err != nil || c.conf.IPAM.Type == "" {
		return err
	}
	return ipamError(ipam.ExecCheck(c.conf.IPAM.Type, c.StdinData))
}

func (c call) checkInterface(leased agentapi.Link, result *current.Result) error {
	link, err := netlink.LinkByName(c.IfName)
	if err != nil || link.Attrs().Index != leased.Index {
		return fmt.Errorf("%s is not the interface of lease %s", c.IfName, leased.Lease)
	}
	i := slices.IndexFunc(result.Interfaces, func(iface *current.Interface) bool { return iface.Name == c.IfName && iface.Sandbox != "" })
	switch mac := link.Attrs().HardwareAddr.String(); {
	case i < 0:
		return fmt.Errorf("prevResult has no interface %s", c.IfName)
	case link.Attrs().Flags&net.FlagUp == 0:
		return fmt.Errorf("%s is down", c.IfName)
	case result.Interfaces[i].Mac != "" && !strings.EqualFold(mac, result.Interfaces[i].Mac):
		return fmt.Errorf("%s has the MAC %s, not %s", c.IfName, mac, result.Interfaces[i].Mac)
	}
	addresses, err := netlinksafe.AddrList(link, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	for _, ip := range result.IPs {
		if ip.Interface != nil && *ip.Interface == i && !slices.ContainsFunc(addresses, netlink.Addr{IPNet: &ip.Address}.Equal) {
			return fmt.Errorf("%s has lost its address %s", c.IfName, &ip.Address)
		}
	}
	return nil
}
