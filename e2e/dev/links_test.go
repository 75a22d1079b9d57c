package dev

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"

	"fabricbios.io/fabricbios/internal/check"
)

// links returns the names of the pod's links of the kinds that a lease makes.
func (p pod) links(t *testing.T) (names []string) {
	t.Helper()
	check.OK(t, p.do(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			if link.Type() == "macvlan" || link.Type() == "ifb" {
				names = append(names, link.Attrs().Name)
			}
		}
		return err
	}))
	slices.Sort(names)
	return names
}

// with runs steps on one of the pod's links.
func (p pod) with(t *testing.T, name string, steps ...func(netlink.Link) error) {
	t.Helper()
	check.OK(t, p.do(func() error {
		link, err := netlink.LinkByName(name)
		for _, step := range steps {
			if err == nil {
				err = step(link)
			}
		}
		return err
	}))
}

func moveTo(p pod) func(netlink.Link) error {
	return func(link netlink.Link) error {
		target, err := ns.GetNS(p.NetNS)
		if err != nil {
			return err
		}
		return errors.Join(netlink.LinkSetNsFd(link, int(target.Fd())), target.Close())
	}
}

func stack(name string) func(netlink.Link) error {
	return func(link netlink.Link) error {
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: netlink.LinkAttrs{Name: name, ParentIndex: link.Attrs().Index}})
	}
}

// named is the same pod with another interface.
func (p pod) named(name string) pod {
	conf := *p.RuntimeConf
	conf.IfName = name
	return pod{&conf}
}

// plain returns a network of one plugin with only the given keys.
func (n *node) plain(version, keys string) *libcni.NetworkConfigList {
	list, err := libcni.NetworkConfFromBytes(fmt.Appendf(nil, `{"cniVersion": %q, "name": "plain", "plugins": [{"type": "fabricbios", "agentSocket": %q, %s}]}`,
		version, n.dir+"/agent.sock", keys))
	check.OK(n.t, err)
	return list
}

func (n *node) attach(p pod, network *libcni.NetworkConfigList) *current.Result {
	n.t.Helper()
	result, err := n.cni.AddNetworkList(n.t.Context(), network, p.RuntimeConf)
	check.OK(n.t, err)
	check.Equal(n.t, result.Version(), network.CNIVersion)
	converted, err := current.NewResultFromResult(result)
	check.OK(n.t, err)
	return converted
}

func (n *node) revoke(l lease) error {
	_, err := n.fabricctl("lease", "revoke", l.ID)
	return err
}
