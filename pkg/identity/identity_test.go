package identity_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

var agent = identity.Principal{Role: identity.Agent, Name: "n1.example"}

func newCA(t *testing.T) *identity.CA {
	t.Helper()
	ca, err := identity.NewCA()
	check.OK(t, err)
	pair, err := ca.PEM()
	check.OK(t, err)
	ca, err = identity.ParseCA(pair)
	check.OK(t, err)
	return ca
}

func TestACertificateLastsThirtyDaysUnlessRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca, dir := newCA(t), t.TempDir()
		_, err := identity.Enrol(t.Context(), filepath.Join(dir, "idle"), ca.Trust(), ca.Enroller(agent))
		check.OK(t, err)
		self, err := identity.Enrol(t.Context(), filepath.Join(dir, "renewed"), ca.Trust(), ca.Enroller(agent))
		check.OK(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 31*24*time.Hour)
		defer cancel()
		self.Renew(ctx, ca.Enroller(agent), check.Log(t))

		_, err = identity.Load(filepath.Join(dir, "idle"), ca.Trust())
		check.Is(t, err, wire.Untrusted)
		loaded, err := identity.Load(filepath.Join(dir, "renewed"), ca.Trust())
		check.OK(t, err)
		check.Equal(t, loaded.Principal(), agent)
		if left := time.Until(loaded.TLSCertificate().Leaf.NotAfter); left < 29*24*time.Hour {
			t.Errorf("the certificate has %v left; it was not renewed daily", left)
		}
	})
}

func TestTheCARefusesWhatACertificateMustNotCarry(t *testing.T) {
	ca := newCA(t)
	for _, p := range []identity.Principal{{Role: "root", Name: "n1"}, {Role: identity.Agent, Name: "n1/../n2"}, {Role: identity.Agent}} {
		_, err := identity.Enrol(t.Context(), "", ca.Trust(), ca.Enroller(p))
		check.Is(t, err, wire.Invalid)
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check.OK(t, err)
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	check.OK(t, err)
	_, err = ca.Issue(agent, csr)
	check.Says(t, err, "want Ed25519")
	csr[len(csr)-1]++
	_, err = ca.Issue(agent, csr)
	check.Says(t, err, "verification failure")
}

func TestNoTrustTrustsNobody(t *testing.T) {
	_, err := identity.Enrol(t.Context(), "", identity.Trust{}, newCA(t).Enroller(agent))
	check.Is(t, err, wire.Untrusted)
}
