// Package shim is the CNI binary. It runs IPAM and sets addresses, and asks the
// agent for everything that needs a lease.
package shim

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/containernetworking/plugins/pkg/ipam"

	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// The agent gives up on a call before the plugin does.
	callTimeout = 75 * time.Second
	// errNotAvailable is the code with which STATUS says that ADD would fail.
	errNotAvailable = 50
)

// Main runs the CNI command that the environment names, and exits.
func Main(about string) {
	skel.PluginMainFuncs(
		skel.CNIFuncs{Add: command(add), Del: command(del), Check: command(verify), GC: command(gc), Status: command(status)},
		version.PluginSupports("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"), about)
}

// A call is one run of the plugin. Only ADD looks at the rest of the configuration,
// so a mistake there cannot keep a pod from being deleted.
type call struct {
	*skel.CmdArgs
	conf   types.PluginConf
	socket string
}

func command(run func(call) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		c := call{CmdArgs: args}
		var own struct{ AgentSocket string }
		if err := cmp.Or(json.Unmarshal(args.StdinData, &c.conf), json.Unmarshal(args.StdinData, &own), version.ParsePrevResult(&c.conf)); err != nil {
			return types.NewError(types.ErrDecodingFailure, err.Error(), "")
		}
		c.socket = cmp.Or(own.AgentSocket, agentapi.DefaultSocket)
		return cniError(run(c))
	}
}

func cniError(err error) error {
	if err == nil {
		return nil
	}
	code := types.ErrInternal
	switch wire.StatusOf(err) {
	case wire.Invalid, wire.NotFound:
		code = types.ErrInvalidNetworkConfig
	case wire.Unavailable, wire.Exhausted, wire.Held:
		code = types.ErrTryAgainLater
	default:
		if inner, ok := errors.AsType[*types.Error](err); ok {
			code = inner.Code
		}
	}
	return types.NewError(code, err.Error(), "")
}

func (c call) ask(r agentapi.NetworkRequest) (agentapi.Link, error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	r.Attachment = agentapi.Attachment{Network: c.conf.Name, ContainerID: c.ContainerID, Interface: c.IfName}
	return r.Send(ctx, c.socket)
}

// del gives the address back only after the interface that has it is gone.
func del(c call) error {
	if _, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Del}); err != nil || c.conf.IPAM.Type == "" {
		return err
	}
	return ipamError(ipam.ExecDel(c.conf.IPAM.Type, c.StdinData))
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

func status(c call) error {
	if _, err := c.ask(agentapi.NetworkRequest{Verb: agentapi.Status}); err != nil {
		return types.NewError(errNotAvailable, err.Error(), "")
	}
	if c.conf.IPAM.Type == "" {
		return nil
	}
	return ipamError(ipam.ExecStatus(c.conf.IPAM.Type, c.StdinData))
}

func ipamError(err error) error {
	if err != nil {
		return fmt.Errorf("ipam: %w", err)
	}
	return nil
}
