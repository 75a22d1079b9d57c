package control

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
	"golang.org/x/time/rate"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// A connection's certificate is checked again this often, since its CA may have been dropped.
	recheckInterval  = 30 * time.Second
	maxConnectionAge = time.Hour
	maxAnonymousAge  = time.Minute
	requestTimeout   = 10 * time.Second
	// Past this many handshakes a second, a client must first show that it has its address.
	handshakeRate = 500
	// overLimit is the code with which a connection is closed at once.
	overLimit quic.ApplicationErrorCode = 1
)

// ServerConfig configures Listen.
type ServerConfig struct {
	Address string
	Self    *identity.Self
	// ResetKey should outlive the process. With it, a restarted server tells old
	// clients at once that their connection is gone.
	ResetKey [32]byte
	Log      *slog.Logger
}

// A Server answers requests on one UDP socket.
type Server struct {
	cfg       ServerConfig
	transport *quic.Transport
	listener  *quic.Listener
	accounts  accounts
}

// Listen opens the socket. Requests wait until Serve is called.
func Listen(cfg ServerConfig) (*Server, error) {
	socket, err := new(net.ListenConfig).ListenPacket(context.Background(), "udp", cfg.Address)
	if err != nil {
		return nil, err
	}
	handshakes := rate.NewLimiter(handshakeRate, handshakeRate)
	s := &Server{cfg: cfg, accounts: accounts{open: map[client]*account{}, totals: map[*quota]int{}}, transport: &quic.Transport{
		Conn: socket, StatelessResetKey: (*quic.StatelessResetKey)(&cfg.ResetKey),
		VerifySourceAddress: func(net.Addr) bool { return !handshakes.Allow() },
	}}
	config := tlsConfig()
	config.ClientAuth = tls.RequestClientCert // Enrolment has none.
	config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cfg.Self.TLSCertificate(), nil }
	config.VerifyConnection = func(state tls.ConnectionState) error {
		_, err := s.caller(state)
		if err != nil {
			cfg.Log.Warn("refused a connection", "err", err)
		}
		return err
	}
	if s.listener, err = s.transport.Listen(config, quicConfig(maxStreams)); err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return s, nil
}

// Address returns the address that the server is bound to.
func (s *Server) Address() netip.AddrPort {
	address, _ := s.listener.Addr().(*net.UDPAddr)
	return address.AddrPort()
}

// Close releases the socket.
func (s *Server) Close() error { return errors.Join(s.transport.Close(), s.transport.Conn.Close()) }

// Serve answers requests until ctx ends, and then waits for its handlers.
func (s *Server) Serve(ctx context.Context, mux *Mux) error {
	var conns sync.WaitGroup
	defer conns.Wait()
	for {
		conn, err := s.listener.Accept(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return fmt.Errorf("accept on %s: %w", s.Address(), err)
		}
		conns.Go(func() { s.serveConn(ctx, conn, mux) })
	}
}

func (s *Server) caller(state tls.ConnectionState) (identity.Principal, error) {
	if len(state.PeerCertificates) == 0 {
		return identity.Principal{}, nil
	}
	return s.cfg.Self.Trust().Verify(state.PeerCertificates[0])
}

func (s *Server) serveConn(ctx context.Context, conn *quic.Conn, mux *Mux) {
	state := conn.ConnectionState().TLS
	caller, err := s.caller(state)
	if err != nil {
		hangUp(conn)
		return
	}
	account, disconnect, err := s.accounts.connect(caller, conn.RemoteAddr())
	if err != nil {
		_ = conn.CloseWithError(overLimit, err.Error()) // It always returns nil.
		return
	}
	defer disconnect()
	var streams sync.WaitGroup
	defer streams.Wait()
	defer hangUp(conn)

	age := maxAnonymousAge
	if caller.Role != identity.Anonymous {
		age = min(pace.Jitter(maxConnectionAge), time.Until(state.PeerCertificates[0].NotAfter))
	}
	ctx, cancel := context.WithTimeout(ctx, age)
	defer cancel()
	streams.Go(func() {
		defer cancel()
		for pace.Sleep(ctx, recheckInterval) {
			if _, err := s.caller(state); err != nil {
				return
			}
		}
	})
	for {
		stream, err := conn.AcceptStream(ctx)
		if err != nil {
			return
		}
		streams.Go(func() { s.serveStream(stream, caller, account, mux) })
	}
}

// serveStream runs a handler under the stream's context, which ends when the
// client gives up or the connection closes.
func (s *Server) serveStream(stream *quic.Stream, caller identity.Principal, account *account, mux *Mux) {
	defer stream.Close()
	defer stream.CancelRead(0)

	in := &metered{Reader: stream, account: account}
	defer in.release()
	var last any
	request, err := readRequest(stream, in)
	if err == nil {
		last, err = mux.dispatch(stream.Context(), caller, account, request, func(reply any) error {
			return writeMessage(stream, wire.Frame{Op: request.Op, More: true}, reply)
		})
	}
	if err == nil {
		err = writeMessage(stream, wire.Frame{Op: request.Op}, last)
	}
	if err == nil || stream.Context().Err() != nil {
		return
	}
	level := slog.LevelWarn
	if errors.Is(err, wire.NotFound) { // fabricctl looks for a lease by asking every provider.
		level = slog.LevelDebug
	}
	if account.complaints.Allow() {
		s.cfg.Log.Log(stream.Context(), level, "request refused", "op", request.Op, "caller", caller, "err", err)
	}
	// A caller that does not read its refusals must not make them pile up.
	_ = stream.SetWriteDeadline(time.Now().Add(requestTimeout)) // It always returns nil.
	if err := wire.WriteFrame(stream, wire.Frame{Op: request.Op, Status: wire.StatusOf(err), Payload: []byte(err.Error())}); err != nil {
		stream.CancelWrite(0)
	}
}

func readRequest(stream *quic.Stream, in *metered) (wire.Frame, error) {
	if err := in.account.enter(arriving); err != nil {
		return wire.Frame{}, err
	}
	defer in.account.leave(arriving)
	_ = stream.SetReadDeadline(time.Now().Add(requestTimeout)) // It always returns nil.
	request, err := wire.ReadFrame(in)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = wire.Errorf(wire.Unavailable, "the request did not arrive within %v", requestTimeout)
	}
	return request, err
}

func writeMessage(stream *quic.Stream, frame wire.Frame, message any) (err error) {
	if frame.Payload, err = wire.Marshal(message); err != nil {
		return err
	}
	return wire.WriteFrame(stream, frame)
}

func hangUp(conn *quic.Conn) { _ = conn.CloseWithError(0, "") } // It always returns nil.
