package shim

import (
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ipam"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/pkg/agentapi"
)

func add(c call) error {
	lease, err := parseLease(c.StdinData, c.Args, c.ContainerID)
	if err != nil {
		return types.NewError(types.ErrInvalidNetworkConfig, err.Error(), "")
	}
	lease.Link.Netns, lease.Link.Name = c.Netns, c.IfName
	link, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Add, Lease: lease})
	if err != nil {
		return err
	}
	result, err := c.address(&current.Interface{Name: c.IfName, Mac: link.MAC, PciID: link.PCIAddress, Sandbox: c.Netns})
	if err == nil {
		result, err = c.chain(result)
	}
	if err != nil {
		return errors.Join(err, del(c))
	}
	return types.PrintResult(result, c.conf.CNIVersion)
}

// address gives the interface its addresses and routes.
func (c call) address(iface *current.Interface) (*current.Result, error) {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	if c.conf.IPAM.Type != "" {
		allocated, err := ipam.ExecAdd(c.conf.IPAM.Type, c.StdinData)
		if err == nil {
			result, err = current.NewResultFromResult(allocated)
		}
		if err != nil {
			return nil, ipamError(err)
		}
	}
	result.Interfaces = []*current.Interface{iface}
	if !c.conf.DNS.IsEmpty() {
		result.DNS = c.conf.DNS
	}
	for _, ip := range result.IPs {
		ip.Interface = new(0)
	}
	if len(result.IPs) == 0 {
		return result, nil
	}
	return result, ns.WithNetNSPath(c.Netns, func(ns.NetNS) error { return ipam.ConfigureIface(c.IfName, result) })
}

// chain appends a result to that of the plugins before this one.
func (c call) chain(result *current.Result) (*current.Result, error) {
	if c.conf.PrevResult == nil {
		return result, nil
	}
	all, err := current.NewResultFromResult(c.conf.PrevResult)
	if err != nil {
		return nil, err
	}
	for _, ip := range result.IPs {
		ip.Interface = new(len(all.Interfaces))
	}
	all.Interfaces, all.IPs, all.Routes = append(all.Interfaces, result.Interfaces...), append(all.IPs, result.IPs...), append(all.Routes, result.Routes...)
	if all.DNS.IsEmpty() {
		all.DNS = result.DNS
	}
	return all, nil
}

// verify is CHECK. It confirms the lease, the interface, and the addresses that ADD reported.
func verify(c call) error {
	link, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Check})
	if err != nil {
		return err
	}
	if c.conf.PrevResult == nil {
		return types.NewError(types.ErrInvalidNetworkConfig, "CHECK needs prevResult", "")
	}
	result, err := current.NewResultFromResult(c.conf.PrevResult)
	if err == nil {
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
	addresses, err := netlink.AddrList(link, netlink.FAMILY_ALL)
	if err != nil {
		return err
	}
	for _, ip := range result.IPs {
		i := ip.Interface
		ours := i != nil && *i >= 0 && *i < len(result.Interfaces) && result.Interfaces[*i].Name == c.IfName
		if ours && !slices.ContainsFunc(addresses, netlink.Addr{IPNet: &ip.Address}.Equal) {
			return fmt.Errorf("%s has lost its address %s", c.IfName, &ip.Address)
		}
	}
	return nil
}
