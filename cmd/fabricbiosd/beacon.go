package main

import (
	"fmt"
	"log/slog"
	"strings"

	"fabricbios.io/fabricbios/internal/config"
	"fabricbios.io/fabricbios/pkg/discovery"
)

// openBeacon returns nil unless the file asks for discovery by datagram.
func openBeacon(file config.Provider, log *slog.Logger) (*discovery.Beacon, error) {
	if !file.TLSRequired {
		log.Warn("tls_required is false, but QUIC cannot omit TLS, so it stays on")
	}
	if !file.Discovery.Listen.IsValid() {
		return nil, nil
	}
	socket, err := discovery.Listen(file.Discovery.Listen.AddrPort, strings.TrimSpace(file.Discovery.Interface))
	if err != nil {
		return nil, fmt.Errorf("discovery.listen: %w", err)
	}
	b := &discovery.Beacon{Socket: socket, UnsignedAnnouncements: !file.SignedAnnounceRequired, UnsignedSolicitations: !file.SignedSolicitRequired, Log: log}
	for _, peer := range file.Discovery.Peers {
		b.To = append(b.To, peer.AddrPort)
	}
	if file.Discovery.Listen.Addr().IsMulticast() {
		b.To = append(b.To, file.Discovery.Listen.AddrPort)
	}
	return b, nil
}
