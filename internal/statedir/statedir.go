// Package statedir is how fabricctl and a --dev agent find a fabric: through the
// files that the controller, or a --dev provider, leaves in its state directory.
package statedir

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
)

// A Dir is the path of a state directory.
type Dir string

// Default is the state directory of the controller, in whose container fabricctl runs.
const Default Dir = "/run/fabricbios-controller"

const (
	devCAFile    = "dev-ca.pem"
	trustFile    = "ca.crt"
	operatorFile = "operator.pem"
	endpointFile = "endpoint.json"
)

func (d Dir) path(name string) string { return filepath.Join(string(d), name) }

// DevCA returns the CA of a --dev fabric.
func (d Dir) DevCA() (*identity.CA, error) {
	data, err := os.ReadFile(d.path(devCAFile))
	if err != nil {
		return nil, err
	}
	ca, err := identity.ParseCA(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.path(devCAFile), err)
	}
	return ca, nil
}

// EnsureDevCA returns the CA of a --dev fabric, and makes it the first time.
func (d Dir) EnsureDevCA() (*identity.CA, error) {
	ca, err := d.DevCA()
	if !errors.Is(err, fs.ErrNotExist) {
		return ca, err
	}
	if ca, err = identity.NewCA(); err != nil {
		return nil, err
	}
	data, err := ca.PEM()
	if err != nil {
		return nil, err
	}
	return ca, atomicfile.Write(d.path(devCAFile), data, 0o600)
}

// Publish leaves an operator's identity and the way to a server, and keeps the
// identity fresh until ctx ends.
func (d Dir) Publish(ctx context.Context, ca *identity.CA, server control.Peer, log *slog.Logger) error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	enrol := ca.Enroller(identity.Principal{Role: identity.Operator, Name: "admin"})
	operator, err := identity.Enrol(ctx, d.path(operatorFile), ca.Trust(), enrol)
	if err != nil {
		return err
	}
	endpoint, err := json.Marshal(server)
	if err == nil {
		err = atomicfile.Write(d.path(trustFile), ca.TrustPEM(), 0o644)
	}
	if err == nil { // Last, because it is what others wait for.
		err = atomicfile.Write(d.path(endpointFile), endpoint, 0o644)
	}
	if err == nil {
		operator.Renew(ctx, enrol, log)
	}
	return err
}

// Endpoint returns the server that Publish named.
func (d Dir) Endpoint() (server control.Peer, _ error) {
	data, err := os.ReadFile(d.path(endpointFile))
	if errors.Is(err, fs.ErrNotExist) {
		return server, fmt.Errorf("--state-dir: no fabricbios-controller or fabricbiosd --dev has started in %s: %w", d, err)
	}
	if err == nil {
		err = json.Unmarshal(data, &server)
	}
	if err != nil {
		return server, fmt.Errorf("--state-dir: read %s: %w", endpointFile, err)
	}
	return server, nil
}

// Credentials returns the operator's identity and the CA certificates, as one PEM file.
func (d Dir) Credentials() ([]byte, error) {
	operator, operatorErr := os.ReadFile(d.path(operatorFile))
	trust, trustErr := os.ReadFile(d.path(trustFile))
	return append(operator, trust...), errors.Join(operatorErr, trustErr)
}

// Operator returns the identity that Publish left.
func (d Dir) Operator() (*identity.Self, error) {
	trust, err := identity.ReadTrust(d.path(trustFile))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.path(trustFile), err)
	}
	return identity.Load(d.path(operatorFile), trust)
}
