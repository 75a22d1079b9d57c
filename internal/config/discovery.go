package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

// Discovery says where a provider sends and hears datagrams.
type Discovery struct {
	Listen    Endpoint   `json:"listen"`
	Interface string     `json:"interface"`
	Peers     []Endpoint `json:"peers"`
}

// An Endpoint is an IP address and a port.
type Endpoint struct{ netip.AddrPort }

// UnmarshalJSON implements json.Unmarshaler.
func (e *Endpoint) UnmarshalJSON(data []byte) (err error) {
	if e.AddrPort, err = netip.ParseAddrPort(strings.Trim(string(data), `" `)); err != nil || e.Port() == 0 {
		return errors.New("IP:PORT, such as 192.0.2.1:7410")
	}
	return nil
}

func (d Discovery) validate() error {
	switch {
	case len(d.Peers) > 0 && !d.Listen.IsValid():
		return errors.New("discovery.peers needs discovery.listen, such as 0.0.0.0:7410")
	case d.Interface != "" && !d.Listen.Addr().IsMulticast():
		return fmt.Errorf("discovery.interface is %q, but discovery.listen is no multicast group", d.Interface)
	}
	return nil
}
