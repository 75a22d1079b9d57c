// Package identity issues and verifies the Ed25519 certificates that name every
// party to the protocol.
package identity

import (
	"crypto/ed25519"
	"crypto/x509"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"fabricbios.io/fabricbios/pkg/wire"
)

// A Role decides which operations a party may ask for.
type Role string

// The roles. The zero Role is a caller with no certificate.
const (
	Anonymous  Role = ""
	Provider   Role = "provider"
	Agent      Role = "agent"
	Controller Role = "controller"
	Operator   Role = "operator"
)

// A Principal is a role and a name. A node's provider and agent both bear the node's name.
type Principal struct {
	Role Role   `json:"role"`
	Name string `json:"name"`
}

// TheController returns the principal that every controller replica uses.
func TheController() Principal { return Principal{Role: Controller, Name: "fabricbios"} }

func (p Principal) String() string {
	if p.Role == Anonymous {
		return "anonymous"
	}
	return string(p.Role) + "/" + p.Name
}

// Names follow Kubernetes' rule for nodes.
var validName = regexp.MustCompile(`^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$`)

// Validate reports whether a certificate can carry p.
func (p Principal) Validate() error {
	if !slices.Contains([]Role{Provider, Agent, Controller, Operator}, p.Role) {
		return wire.Errorf(wire.Invalid, "role is %q; want provider, agent, controller or operator", p.Role)
	}
	if !validName.MatchString(p.Name) {
		return wire.Errorf(wire.Invalid, "name is %q; want at most 253 lower-case letters, digits, dots and hyphens", p.Name)
	}
	return nil
}

const uriScheme = "fabricbios"

func (p Principal) uri() *url.URL {
	return &url.URL{Scheme: uriScheme, Host: string(p.Role), Path: "/" + p.Name}
}

// Trust is the set of certificate authorities that a party believes.
type Trust struct{ roots *x509.CertPool }

// ParseTrust reads one or more CA certificates in PEM.
func ParseTrust(certificates []byte) (Trust, error) {
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(certificates) {
		return Trust{}, wire.Errorf(wire.Invalid, "no CA certificate in PEM form")
	}
	return Trust{roots}, nil
}

// Verify returns the principal that a certificate proves now.
func (t Trust) Verify(cert *x509.Certificate) (Principal, error) {
	if t.roots == nil { // x509 would fall back on the system's roots.
		return Principal{}, wire.Errorf(wire.Untrusted, "no CA is configured")
	}
	_, err := cert.Verify(x509.VerifyOptions{Roots: t.roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}})
	if err != nil {
		return Principal{}, wire.Errorf(wire.Untrusted, "%w", err)
	}
	if _, ok := cert.PublicKey.(ed25519.PublicKey); !ok || len(cert.URIs) != 1 || cert.URIs[0].Scheme != uriScheme {
		return Principal{}, wire.Errorf(wire.Untrusted, "not an Ed25519 certificate with one %s:// name", uriScheme)
	}
	p := Principal{Role: Role(cert.URIs[0].Host), Name: strings.TrimPrefix(cert.URIs[0].Path, "/")}
	if err := p.Validate(); err != nil {
		return Principal{}, wire.Errorf(wire.Untrusted, "%w", err)
	}
	return p, nil
}
