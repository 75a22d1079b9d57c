package control

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"

	"github.com/quic-go/quic-go"

	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A Peer is a server, and who it must prove to be.
type Peer struct {
	identity.Principal
	Address string `json:"address"`
}

// ProviderPeer returns the peer for a provider.
func ProviderPeer(p wire.Provider) Peer {
	return Peer{identity.Principal{Role: identity.Provider, Name: p.Name}, p.Address}
}

// ControllerPeer returns the peer for the controller at an address.
func ControllerPeer(address string) Peer { return Peer{identity.TheController(), address} }

func (p Peer) String() string { return fmt.Sprintf("%s at %s", p.Principal, p.Address) }

// A Client keeps one connection to each peer that it talks to.
type Client struct {
	trust identity.Trust
	self  *identity.Self

	mu    sync.Mutex
	dials map[Peer]*dial
}

type dial struct {
	done   chan struct{}
	cancel context.CancelFunc
	conn   *quic.Conn
	err    error
}

// NewClient returns a client that speaks as self.
func NewClient(self *identity.Self) *Client {
	return &Client{trust: self.Trust(), self: self, dials: map[Peer]*dial{}}
}

// NewAnonymousClient returns a client with no certificate, which can only enrol.
func NewAnonymousClient(trust identity.Trust) *Client {
	return &Client{trust: trust, dials: map[Peer]*dial{}}
}

// Close closes every connection.
func (c *Client) Close() {
	c.mu.Lock()
	dials := c.dials
	c.dials = map[Peer]*dial{}
	c.mu.Unlock()
	for _, d := range dials {
		d.cancel()
		if <-d.done; d.conn != nil {
			hangUp(d.conn)
		}
	}
}

// connect returns the connection to a peer. Callers share one dial, which none of them can cancel.
func (c *Client) connect(ctx context.Context, peer Peer) (*quic.Conn, error) {
	c.mu.Lock()
	d, ok := c.dials[peer]
	if !ok || d.dead() {
		var dialCtx context.Context
		d = &dial{done: make(chan struct{})}
		dialCtx, d.cancel = context.WithCancel(context.WithoutCancel(ctx))
		c.dials[peer] = d
		go func() {
			defer close(d.done)
			d.conn, d.err = quic.DialAddr(dialCtx, peer.Address, c.tlsConfig(peer), quicConfig(-1))
		}()
	}
	c.mu.Unlock()
	select {
	case <-d.done:
		return d.conn, d.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (d *dial) dead() bool {
	select {
	case <-d.done:
		return d.err != nil || d.conn.Context().Err() != nil
	default:
		return false
	}
}

func (c *Client) tlsConfig(peer Peer) *tls.Config {
	config := tlsConfig()
	config.InsecureSkipVerify = true // Peers have no host names. VerifyConnection checks the chain and the principal.
	config.VerifyConnection = func(state tls.ConnectionState) error {
		server, err := c.trust.Verify(state.PeerCertificates[0])
		if err == nil && server != peer.Principal {
			return wire.Errorf(wire.Untrusted, "the server is %s", server)
		}
		return err
	}
	if c.self != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.self.TLSCertificate(), nil }
	}
	return config
}

// QUIC reports TLS alert 42, bad_certificate, as this code.
const badCertificate quic.TransportErrorCode = 0x100 + 42

// transportError gives a failure to exchange frames its status.
func transportError(peer Peer, err error) error {
	if refusal, ok := errors.AsType[*quic.TransportError](err); ok && refusal.Remote && refusal.ErrorCode == badCertificate {
		return wire.Errorf(wire.Untrusted, "%s refused our certificate", peer)
	}
	if _, ok := errors.AsType[wire.Status](err); ok {
		return fmt.Errorf("%s: %w", peer, err)
	}
	return wire.Errorf(wire.Unavailable, "%s: %w", peer, err)
}
