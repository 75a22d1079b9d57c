package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"strconv"

	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A device is cut off by killing whoever has it, so its I/O is left to a tenant: this program
// again, in a cgroup that serves once. The next tenant is always ready, so no bind times its start.
type device struct {
	resource wire.ResourceID
	// leave follows each tenant that opened the device.
	leave func()

	tenant process
	cgroup string
}

func (h *holder) newNIC() transport {
	d := &device{resource: wire.KindNIC.Resource(rdmaPort().Device), leave: h.closeRegion}
	d.hire()
	return d
}

func newVFIO() transport {
	d := &device{resource: wire.KindVF.Resource(vfAddress(vfioDir)), leave: func() {}}
	d.hire()
	return d
}

func (d *device) hire() {
	d.tenant, d.cgroup = start(get(os.Executable()), "lab-tenant"), get(os.MkdirTemp("/sys/fs/cgroup", "bench"))
	must(host.WriteAttr(strconv.Itoa(d.tenant.Process.Pid), d.cgroup, "cgroup.procs"))
	d.tenant.line()
}

func (d *device) close(ctx context.Context) {
	d.tenant.kill()
	await(ctx, func() error { return os.Remove(d.cgroup) })
}

func (d *device) request() request {
	params := wire.Params{Device: &wire.DeviceParams{Cgroup: d.cgroup}}
	if d.resource.Kind() == wire.KindVF {
		params.Link = &wire.LinkParams{Allocated: true}
	}
	return request{provider: n1, resource: d.resource, params: params}
}

func (d *device) attach(ctx context.Context, _ wire.AllocReply) path { return d.byHand(ctx) }

func (d *device) byHand(ctx context.Context) path {
	get(d.order(string(d.resource.Kind())))
	return path{
		op: func() error {
			_, err := d.order("op")
			return err
		},
		load: func() float64 { return get(d.order("load")) },
		close: func() {
			d.close(ctx)
			d.leave()
			d.hire()
		},
	}
}

func (d *device) order(word string) (float64, error) {
	if _, err := fmt.Fprintln(d.tenant.in, word); err != nil || !d.tenant.out.Scan() {
		return 0, errors.New("the tenant has ended")
	}
	return strconv.ParseFloat(d.tenant.out.Text(), 64)
}

// serveTenant answers each order with a number, or with why it failed.
func serveTenant(ctx context.Context) {
	memory := region{&holder{peer: get(rpc.Dial("tcp", farHost+peerPort))}, rdmaPort()}
	var p path
	fmt.Println("ready")
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		var answer any = 0
		switch orders.Text() {
		case string(wire.KindNIC):
			p = memory.byHand(ctx)
		case string(wire.KindVF):
			p = registerPath()
		case "op":
			if err := p.op(); err != nil {
				answer = err
			}
		case "load":
			answer = p.load()
		}
		fmt.Println(answer)
	}
}
