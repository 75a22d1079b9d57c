package identity_test

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestARunningDaemonMovesToANewCA(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, fresh, path := newCA(t), newCA(t), filepath.Join(t.TempDir(), "ca.crt")
		trust := old.Trust()
		self, err := identity.Enrol(t.Context(), "", trust, old.Enroller(agent))
		check.OK(t, err)
		first := self.TLSCertificate().Leaf

		var issuing atomic.Pointer[identity.CA]
		go trust.Follow(t.Context(), path, check.Log(t))
		go self.Renew(t.Context(), func(ctx context.Context, csr []byte) ([]byte, error) { return issuing.Load().Enroller(agent)(ctx, csr) }, check.Log(t))
		for _, ca := range []*identity.CA{old.Beside(fresh), fresh.Beside(old), fresh} {
			issuing.Store(ca)
			check.OK(t, os.WriteFile(path, ca.TrustPEM(), 0o600))
			time.Sleep(time.Minute + time.Second)
			check.Equal(t, self.Trust().Authorities(), ca.Trust().Authorities())
			check.Equal(t, self.Issuer(), ca.Trust().Authorities()[0])
		}
		_, err = self.Trust().Verify(first)
		check.Is(t, err, wire.Untrusted)

		check.OK(t, os.WriteFile(path, nil, 0o600))
		time.Sleep(time.Minute)
		_, err = self.Trust().Verify(self.TLSCertificate().Leaf)
		check.OK(t, err)
	})
}

func TestARememberedSignerEndsWithItsCertificateOrItsCA(t *testing.T) {
	for name, pass := range map[string]func(*testing.T, identity.Trust){
		"expiry": func(*testing.T, identity.Trust) { time.Sleep(31 * 24 * time.Hour) },
		"a new CA": func(t *testing.T, trust identity.Trust) {
			path := filepath.Join(t.TempDir(), "ca.crt")
			check.OK(t, os.WriteFile(path, newCA(t).TrustPEM(), 0o600))
			go trust.Follow(t.Context(), path, check.Log(t))
			time.Sleep(time.Minute)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ca := newCA(t)
				trust := ca.Trust()
				self, err := identity.Enrol(t.Context(), "", trust, ca.Enroller(agent))
				check.OK(t, err)
				signed, err := self.Sign("test", wire.Empty{})
				check.OK(t, err)
				_, err = trust.Open("test", signed, new(wire.Empty))
				check.OK(t, err)
				pass(t, trust)
				_, err = trust.Open("test", signed, new(wire.Empty))
				check.Is(t, err, wire.Untrusted)
			})
		})
	}
}
