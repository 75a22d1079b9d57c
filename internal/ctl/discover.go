package ctl

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/discovery"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A survey asks twice, since a datagram may be lost.
const surveyRounds, surveyRound = 2, time.Second

func parseEndpoint(flag, text string) (netip.AddrPort, error) {
	address, err := netip.ParseAddrPort(strings.TrimSpace(text))
	if err != nil || address.Port() == 0 {
		return address, fmt.Errorf("--%s has %q; want IP:PORT, such as 192.0.2.1:7410", flag, text)
	}
	return address, nil
}

func (o *options) listener(f *fabric, socket *net.UDPConn) discovery.Listener {
	return discovery.Listener{Socket: socket, Self: f.self, Unsigned: o.trustedFabric, Refused: func(from netip.AddrPort, err error) {
		fmt.Fprintf(f.errOut, "ignored an announcement from %s: %s\n", from, cell(err.Error()))
	}}
}

// survey returns the providers that answer at the addresses of --solicit, by name.
func (o *options) survey(ctx context.Context, f *fabric) (all []wire.Announcement, _ error) {
	heard := map[string]wire.Announcement{}
	for range surveyRounds {
		if err := o.solicitOnce(ctx, f, func(a wire.Announcement) { heard[a.Provider.Name] = a }); err != nil {
			return nil, err
		}
	}
	if len(heard) == 0 {
		return nil, errors.New("no provider answered; see that discovery.listen is set there, that it trusts these credentials, and that the clocks agree")
	}
	for _, name := range slices.Sorted(maps.Keys(heard)) {
		all = append(all, heard[name])
	}
	return all, nil
}

func (o *options) solicitOnce(ctx context.Context, f *fabric, fn func(wire.Announcement)) error {
	socket, err := net.ListenUDP("udp", nil)
	if err != nil {
		return err
	}
	defer socket.Close()
	listener := o.listener(f, socket)
	for _, text := range o.solicit {
		to, err := parseEndpoint("solicit", text)
		if err == nil {
			err = listener.Solicit(to)
		}
		if err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, surveyRound)
	defer cancel()
	return listener.Hear(ctx, true, fn)
}

type providerView struct {
	Name      string         `json:"name"`
	Address   string         `json:"address"`
	Zone      string         `json:"zone,omitempty"`
	Resources []resourceView `json:"resources"`
}

func (f *fabric) showAnnouncements(all ...wire.Announcement) error {
	var views []providerView
	rows := [][]string{{"NAME", "ADDRESS", "RESOURCES", "FENCED"}}
	for _, a := range all {
		view, fenced := providerView{a.Provider.Name, a.Provider.Address, a.Zone, []resourceView{}}, []string{}
		for _, r := range a.Resources {
			if view.Resources = append(view.Resources, viewResource(a.Provider, r)); r.Fence != nil {
				fenced = append(fenced, string(r.ID))
			}
		}
		views, rows = append(views, view), append(rows, []string{view.Name, view.Address, strconv.Itoa(len(a.Resources)), strings.Join(fenced, ",")})
	}
	return f.show(views, rows...)
}

func (o *options) discoverCommand() *cobra.Command {
	var listen string
	cmd := &cobra.Command{Use: "discover", Short: "List the providers that answer --solicit, or that announce themselves at --listen", Args: cobra.NoArgs}
	cmd.Flags().StringVar(&listen, "listen", "", "`IP:PORT` of this machine or of a multicast group; print each announcement, until interrupted")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if (listen == "") == (len(o.solicit) == 0) {
			return errors.New("give either --solicit or --listen")
		}
		f, err := o.prepare(cmd)
		if err != nil {
			return err
		}
		if anonymous := o.trustedFabric && o.credentials == "" && !cmd.Flags().Changed("state-dir"); !anonymous {
			if f.self, err = o.operator(); err != nil {
				return err
			}
		}
		if listen != "" {
			return o.hear(cmd.Context(), f, listen)
		}
		heard, err := o.survey(cmd.Context(), f)
		if err != nil {
			return err
		}
		return f.showAnnouncements(heard...)
	}
	return cmd
}

func (o *options) hear(ctx context.Context, f *fabric, listen string) error {
	address, err := parseEndpoint("listen", listen)
	if err != nil {
		return err
	}
	socket, err := discovery.Listen(address, "")
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var unprinted error
	err = o.listener(f, socket).Hear(ctx, false, func(a wire.Announcement) {
		if unprinted = f.showAnnouncements(a); unprinted != nil {
			stop()
		}
	})
	return errors.Join(err, unprinted)
}
