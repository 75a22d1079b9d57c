package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/quic-go/quic-go"

	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/dataplane/nvmeof"
	"fabricbios.io/fabricbios/pkg/host"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/lease"
	"fabricbios.io/fabricbios/pkg/provider"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// The teardown of a lease on announced prints the time.
	quiet, announced wire.ResourceID = "rdma/quiet", "rdma/announced"
	echoProtocol                     = "echo"
)

// idleTransport does nothing.
type idleTransport struct{ lease.Transport }

func (idleTransport) NodeLocal() bool                                               { return false }
func (idleTransport) Inventory() ([]wire.Resource, error)                           { return nil, nil }
func (idleTransport) Recover(context.Context, []lease.Lease) map[wire.LeaseID]error { return nil }

func (idleTransport) Resolve(id wire.ResourceID) ([]wire.Resource, error) {
	return []wire.Resource{{ID: id, Type: wire.TypeMem, Shared: true}}, nil
}

func (idleTransport) Prepare(context.Context, lease.Lease, wire.Params) ([]byte, error) {
	return nil, nil
}

func (idleTransport) Bind(context.Context, lease.Lease, wire.Params) (wire.Binding, error) {
	return wire.Binding{}, nil
}

func (idleTransport) Teardown(_ context.Context, l lease.Lease) error {
	if l.Resource == announced {
		fmt.Println(time.Now().UnixNano())
	}
	return nil
}

var problems = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))

// serveProviders takes a state directory, a number, and perhaps a controller's address. It
// prints the address of each provider, and then that of a bare QUIC echo.
func serveProviders(ctx context.Context, f *fabric, args []string) {
	var controller *control.Peer
	if len(args) > 2 {
		controller = new(control.ControllerPeer(args[2]))
	}
	for i := range get(strconv.Atoi(args[1])) {
		name := fmt.Sprint("p", i)
		p := get(provider.Open(provider.Config{
			Name: name, StateDir: filepath.Join(args[0], name), Transports: map[wire.Kind]lease.Transport{wire.KindRDMA: idleTransport{}},
			Volumes: get(nvmeof.OpenStorage(nil, 0)), Clock: get(host.NewClock()), Log: problems,
		}))
		server := get(p.Listen(provider.ServerConfig{
			Self: f.enrol(identity.Provider, name), Address: "127.0.0.1:0", PublicIP: netip.MustParseAddr("127.0.0.1"), Controller: controller,
		}))
		go func() { must(server.Serve(ctx)) }()
		fmt.Println(server.Peer().Address)
	}
	config := &tls.Config{Certificates: []tls.Certificate{*f.enrol(identity.Provider, "echo").TLSCertificate()}, NextProtos: []string{echoProtocol}}
	listener := get(quic.ListenAddr("127.0.0.1:0", config, nil))
	go func() {
		for conn := get(listener.Accept(ctx)); ; {
			stream, err := conn.AcceptStream(ctx)
			if err != nil {
				return
			}
			get(stream.Write(get(io.ReadAll(stream))))
			must(stream.Close())
		}
	}()
	fmt.Println(listener.Addr())
	awaitEndOfInput()
}
