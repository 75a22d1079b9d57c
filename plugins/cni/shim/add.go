package shim

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ipam"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/pkg/agentapi"
)

func add(c call) error {
	lease, err := parseLease(c.CmdArgs)
	delegate, unfound := c.delegate()
	if err = cmp.Or(err, c.badLog, unfound); err != nil {
		return types.NewError(types.ErrInvalidNetworkConfig, err.Error(), "")
	}
	plugin := startIPAM(delegate)
	defer plugin.dismiss()
	link, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Add, Lease: lease, IPAM: delegate})
	if err != nil {
		return err
	}
	result, err := c.allocate(plugin, &current.Interface{Name: c.IfName, Mac: link.MAC, PciID: link.PCIAddress, Sandbox: c.Netns})
	if err == nil && !link.VFIO {
		err = ns.WithNetNSPath(c.Netns, func(ns.NetNS) error { return c.configure(result) })
	}
	if err == nil {
		result, err = c.chain(result)
	}
	if err != nil {
		return errors.Join(err, del(c))
	}
	return types.PrintResult(result, c.conf.CNIVersion)
}

// delegate says how to call IPAM again, should no DEL come.
func (c call) delegate() (*agentapi.IPAM, error) {
	if c.conf.IPAM.Type == "" {
		return nil, nil
	}
	plugin, err := invoke.FindInPath(c.conf.IPAM.Type, filepath.SplitList(c.Path))
	if err == nil {
		plugin, err = filepath.Abs(plugin)
	}
	return &agentapi.IPAM{Plugin: plugin, Config: c.StdinData, Args: c.Args, Path: c.Path}, ipamError(err)
}

// allocate gets the interface its addresses and routes.
func (c call) allocate(plugin invoke.Exec, iface *current.Interface) (*current.Result, error) {
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	if c.conf.IPAM.Type != "" {
		allocated, err := invoke.DelegateAdd(context.Background(), c.conf.IPAM.Type, c.StdinData, plugin)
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
	return result, nil
}

// configure runs in the pod's namespace.
func (c call) configure(result *current.Result) error {
	link, err := netlink.LinkByName(c.IfName)
	if err != nil {
		return err
	}
	result.Interfaces[0].Mtu = link.Attrs().MTU
	if err := netlink.LinkAddAltName(link, c.altName()); err != nil || len(result.IPs) == 0 {
		return err
	}
	if err := ipam.ConfigureIface(c.IfName, result); err != nil {
		return err
	}
	if err := announce(c.IfName, result.IPs); err != nil {
		c.log.Warn("the neighbours were not told of the addresses", "err", err)
	}
	return nil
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
