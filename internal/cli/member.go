package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/issuer"
)

// Member is the flags with which a node's daemon joins a fabric.
type Member struct {
	Dev      bool
	StateDir string
	Health   Health

	node, controller, caFile, tokenFile, metrics string
}

// AddFlags declares the flags on cmd.
func (m *Member) AddFlags(cmd *cobra.Command, stateDir, dev string) {
	m.Health.AddFlag(cmd)
	flags := cmd.Flags()
	flags.BoolVar(&m.Dev, "dev", false, dev)
	flags.StringVar(&m.StateDir, "state-dir", stateDir, "`directory` for the state that must outlive the process")
	flags.StringVar(&m.node, "node-name", "", "`name` of this node (default: the host name)")
	flags.StringVar(&m.controller, "controller", "", "`HOST:PORT` of fabricbios-controller")
	flags.StringVar(&m.metrics, "metrics-listen", "", "TCP `HOST:PORT` on which to serve /metrics to Prometheus")
	flags.StringVar(&m.caFile, "ca-file", "/etc/fabricbios/ca/ca.crt", "`file` with the fabric's CA certificates")
	flags.StringVar(&m.tokenFile, "token-file", "/etc/fabricbios/token/token", "`file` with the service-account token, or the token of fabricctl provider invite, to enrol with")
}

// Check validates the flags, makes the state directory's path absolute, and returns
// who the daemon is to be.
func (m *Member) Check(role identity.Role) (p identity.Principal, err error) {
	switch {
	case m.StateDir == "":
		err = errors.New("--state-dir is empty; want a directory")
	case m.Dev && m.controller != "":
		err = errors.New("--dev runs without a controller; leave out --dev or --controller")
	case !m.Dev && m.controller == "":
		err = errors.New("give --controller HOST:PORT, or --dev to run without a cluster")
	case !m.Dev:
		err = CheckAddress("controller", m.controller)
	}
	if err == nil && m.metrics != "" {
		err = CheckAddress("metrics-listen", m.metrics)
	}
	if err = errors.Join(err, m.Health.Check()); err == nil {
		m.StateDir, err = filepath.Abs(m.StateDir)
	}
	if err == nil && m.node == "" {
		m.node, err = os.Hostname()
	}
	if err != nil {
		return p, err
	}
	p = identity.Principal{Role: role, Name: strings.ToLower(strings.TrimSpace(m.node))} // As the kubelet does.
	if err := p.Validate(); err != nil {
		return p, fmt.Errorf("--node-name: %w", err)
	}
	return p, nil
}

// ServeMetrics serves in the background until ctx ends, if the flag asks for that.
func (m *Member) ServeMetrics(ctx context.Context, handler http.Handler, log *slog.Logger) {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", handler)
	serveHTTP(ctx, "metrics-listen", m.metrics, mux, log)
}

// Membership returns the way to enrol with the controller. Its trust follows --ca-file until ctx ends.
func (m *Member) Membership(ctx context.Context, role identity.Role, log *slog.Logger) (issuer.Membership, error) {
	trust, err := identity.ReadTrust(m.caFile)
	if err != nil {
		return issuer.Membership{}, fmt.Errorf("--ca-file: %w", err)
	}
	go trust.Follow(ctx, m.caFile, log)
	return issuer.Membership{
		Controller: control.ControllerPeer(m.controller), Trust: trust, CredentialFile: m.tokenFile,
		IdentityFile: filepath.Join(m.StateDir, string(role)+".pem"), Log: log,
	}, nil
}
