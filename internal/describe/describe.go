// Package describe puts a provider's state into the words that fabricctl and kubectl both show.
package describe

import "fabricbios.io/fabricbios/pkg/wire"

// Fenced is the state of a fenced resource, and of the lease that left it so.
const Fenced = "FENCED"

// Fence says first whether access has ended.
func Fence(f *wire.Fence) string {
	switch {
	case f == nil:
		return ""
	case f.Fault:
		return "needs a reset; " + f.Cause
	case f.CutOff:
		return "access is cut off; " + f.Cause
	default:
		return "access may NOT be cut off; " + f.Cause
	}
}

// Resource returns a state, and for FENCED, CORDONED and UNAVAILABLE the reason.
func Resource(r wire.Resource) (state, reason string) {
	switch {
	case r.Fence != nil:
		return Fenced, Fence(r.Fence)
	case r.Cordoned:
		return "CORDONED", r.Unavailable
	case r.Leases > 0:
		return "LEASED", ""
	case r.Unavailable != "":
		return "UNAVAILABLE", r.Unavailable
	default:
		return "FREE", ""
	}
}
