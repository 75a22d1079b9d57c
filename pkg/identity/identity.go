// Package identity issues and verifies the Ed25519 certificates that name every
// party to the protocol.
package identity

import (
	"net/url"
	"regexp"
	"slices"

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
