package doctor

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	// Datagrams are refused at a minute of skew, and tokens at five.
	maxSkew = 30 * time.Second
	// A certificate of 30 days is renewed daily, so one with less left has missed several renewals.
	minCertificateLife = 25 * 24 * time.Hour
)

func broken(check, detail, fix string) wire.Finding {
	return wire.Finding{Check: check, Verdict: wire.Broken, Detail: detail, Fix: fix}
}

// Unreached explains a failure to talk to a server.
func Unreached(address string, err error) wire.Finding {
	switch {
	case errors.Is(err, wire.Untrusted):
		return broken("certificate", err.Error(), "see that both ends have the current CA certificates and the right time; a provider outside the cluster may need a new invitation")
	case errors.Is(err, wire.Unsupported):
		return limited("version", "it is too old to examine itself", "upgrade it")
	default:
		return broken("udp", err.Error(), "see that it runs, and that no firewall drops UDP to "+address)
	}
}

// Judge adds to a provider's own findings those that take an outsider, who asked and was
// answered at two times, and who trusts some CAs.
func Judge(c wire.Checkup, address string, asked, answered time.Time, authorities []string) []wire.Finding {
	return append([]wire.Finding{{Check: "udp", Detail: "reached at " + address}, clock(c.Now, asked, answered), certificate(c, authorities)}, c.Findings...)
}

// clock counts none of the round trip as skew.
func clock(now, asked, answered time.Time) wire.Finding {
	if skew := max(asked.Sub(now), now.Sub(answered)); skew > maxSkew {
		return broken("clock", fmt.Sprintf("%v from this machine's", skew.Round(time.Second)), "run NTP on both: timedatectl set-ntp true")
	}
	return wire.Finding{Check: "clock", Detail: fmt.Sprintf("within %v of this machine's", maxSkew)}
}

func certificate(c wire.Checkup, authorities []string) wire.Finding {
	switch until := c.NotAfter.UTC().Format(time.DateOnly); {
	case !slices.Equal(c.Authorities, authorities):
		return broken("certificate", fmt.Sprintf("it trusts the CAs %.8s, and this machine %.8s", c.Authorities, authorities),
			"after a step of replace-ca, restart the controller and wait; give the new ca.crt to a provider outside the cluster")
	case c.Issuer != authorities[0]:
		return broken("certificate", fmt.Sprintf("it is from the CA %.8s, which no longer issues", c.Issuer), "wait a minute for its renewal, and otherwise read the provider's log")
	case c.NotAfter.Sub(c.Now) < minCertificateLife:
		return broken("certificate", "it is not being renewed, and ends on "+until, `look for "cannot renew the certificate" in the provider's log`)
	default:
		return wire.Finding{Check: "certificate", Detail: fmt.Sprintf("from the CA %.8s, until %s", c.Issuer, until)}
	}
}
