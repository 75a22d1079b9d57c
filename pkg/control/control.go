// Package control carries requests over QUIC, with mutual TLS 1.3 and one stream a request.
package control

import (
	"crypto/tls"
	"time"

	"github.com/quic-go/quic-go"
)

const (
	alpn = "fabricbios/1"

	// A dead peer is noticed within idleTimeout, whatever is in flight.
	idleTimeout      = 10 * time.Second
	keepAlive        = 3 * time.Second
	handshakeTimeout = 5 * time.Second
	// maxStreams is above a caller's quota, so that one request too many is refused rather than kept waiting.
	maxStreams = 4096
	// maxUnread is what a connection may buffer. It has room for a frame.
	maxUnread = 2 << 20
)

// quicConfig leaves 0-RTT off, so no request can be replayed from a capture.
func quicConfig(incomingStreams int64) *quic.Config {
	return &quic.Config{
		HandshakeIdleTimeout:  handshakeTimeout,
		MaxIdleTimeout:        idleTimeout,
		KeepAlivePeriod:       keepAlive,
		MaxIncomingStreams:    incomingStreams,
		MaxIncomingUniStreams: -1,

		MaxConnectionReceiveWindow: maxUnread,
	}
}

// Without session tickets, every connection shows its certificate afresh.
func tlsConfig() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, NextProtos: []string{alpn}, SessionTicketsDisabled: true}
}
