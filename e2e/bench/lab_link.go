package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"time"

	"github.com/vishvananda/netns"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	sandbox    = "bench"
	podAddress = "10.78.0.60/24"
	vfDir      = "/sys/class/net/eth1/device/virtfn3"
)

// A link is a VF of n1's igb NIC, or a macvlan on that NIC.
type link struct {
	resource wire.ResourceID
	// add and remove are the scripts for doing it by hand.
	add, remove string
}

func newLink(kind wire.Kind) transport {
	ip("netns add " + sandbox)
	if kind == wire.KindMacvlan {
		return link{kind.Resource("eth1"), "ip link add link eth1 name net1 netns bench type macvlan mode bridge", "ip -n bench link del net1"}
	}
	return link{
		kind.Resource(vfAddress(vfDir)),
		"cd " + vfDir + "/net; ip link set * netns bench name net1", "ip -n bench link set net1 netns 1 name benchvf",
	}
}

func vfAddress(dir string) string { return filepath.Base(get(os.Readlink(dir))) }

func (link) close(context.Context) { ip("netns del " + sandbox) }

func (l link) request() request {
	params := &wire.LinkParams{Netns: "/var/run/netns/" + sandbox, Name: "net1"}
	if l.resource.Kind() == wire.KindMacvlan {
		params.Macvlan.Mode = "bridge"
	}
	return request{provider: n1, resource: l.resource, params: wire.Params{Link: params}}
}

func (link) attach(context.Context, wire.AllocReply) path { return linkPath(func() {}) }

func (l link) byHand(context.Context) path {
	shell(l.add)
	return linkPath(func() { shell(l.remove) })
}

func linkPath(leave func()) path {
	shell("ip -n bench -batch - <<END\nlink set net1 up\naddress add " + podAddress + " dev net1\nEND")
	opened := make(chan net.Conn)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine.
		ns := get(netns.GetFromName(sandbox))
		defer ns.Close()
		must(netns.Set(ns))
		opened <- get(net.Dial("udp", farPod+peerPort))
	}()
	conn, count := <-opened, uint64(0)
	return path{
		op: func() error {
			count++
			sent, echoed := binary.BigEndian.AppendUint64(nil, count), make([]byte, 8)
			must(conn.SetDeadline(time.Now().Add(100 * time.Millisecond)))
			_, err := conn.Write(sent)
			for err == nil && !bytes.Equal(sent, echoed) {
				_, err = conn.Read(echoed)
			}
			return err
		},
		load: func() float64 { return iperf3(loadSpan) },
		close: func() {
			must(conn.Close())
			leave()
		},
	}
}

func iperf3(span time.Duration) float64 {
	var out struct {
		End struct {
			Received struct {
				Bits float64 `json:"bits_per_second"`
			} `json:"sum_received"`
		}
	}
	must(json.Unmarshal(output(exec.Command("ip", "netns", "exec", sandbox, "iperf3", "--json", "--client", farPod, "--time", fmt.Sprint(span.Seconds()))), &out))
	return out.End.Received.Bits / 8
}
