package identity

import (
	"context"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

const followInterval = 10 * time.Second

// Trust is the set of certificate authorities that a party believes. The first is the
// one that issues. Copies of a Trust all see what Follow reads.
type Trust struct{ roots *atomic.Pointer[roots] }

type roots struct {
	pool *x509.CertPool
	ids  []string
	// signers go with the roots that vouched for them.
	signers signers
}

func newTrust(certificates []*x509.Certificate) Trust {
	t, r := Trust{new(atomic.Pointer[roots])}, &roots{pool: x509.NewCertPool()}
	for _, cert := range certificates {
		r.pool.AddCert(cert)
		r.ids = append(r.ids, hex.EncodeToString(cert.SubjectKeyId))
	}
	t.roots.Store(r)
	return t
}

// ParseTrust reads one or more CA certificates in PEM, and skips whatever else is there.
func ParseTrust(certificates []byte) (Trust, error) {
	var found []*x509.Certificate
	for block, rest := pem.Decode(certificates); block != nil; block, rest = pem.Decode(rest) {
		if cert, err := x509.ParseCertificate(block.Bytes); err == nil && cert.IsCA {
			found = append(found, cert)
		}
	}
	if len(found) == 0 {
		return Trust{}, wire.Errorf(wire.Invalid, "no CA certificate in PEM form")
	}
	return newTrust(found), nil
}

// ReadTrust is ParseTrust for a file.
func ReadTrust(path string) (Trust, error) {
	certificates, err := os.ReadFile(path)
	if err != nil {
		return Trust{}, err
	}
	return ParseTrust(certificates)
}

// Follow keeps t as a file says, until ctx ends, so that a CA can be replaced with no restart.
func (t Trust) Follow(ctx context.Context, path string, log *slog.Logger) {
	for pace.Sleep(ctx, followInterval) {
		switch read, err := ReadTrust(path); {
		case err != nil:
			log.Warn("cannot read the CA certificates; keeping the earlier ones", "file", path, "err", err)
		case !slices.Equal(read.Authorities(), t.Authorities()):
			t.roots.Store(read.roots.Load())
			log.Info("the CAs have changed", "trusted", t.Authorities())
		}
	}
}

// Authorities returns the key ID of each CA.
func (t Trust) Authorities() []string {
	if t.roots == nil {
		return nil
	}
	return slices.Clone(t.roots.Load().ids)
}

// Verify returns the principal that a certificate proves now.
func (t Trust) Verify(cert *x509.Certificate) (Principal, error) {
	if t.roots == nil {
		return Principal{}, errNoCA
	}
	s, err := t.roots.Load().verify(cert)
	return s.Principal, err
}

var errNoCA = wire.Errorf(wire.Untrusted, "no CA is configured")

func (r *roots) verify(cert *x509.Certificate) (signer, error) {
	chains, err := cert.Verify(x509.VerifyOptions{Roots: r.pool, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}})
	if err != nil {
		return signer{}, wire.Errorf(wire.Untrusted, "%w", err)
	}
	key, ok := cert.PublicKey.(ed25519.PublicKey)
	if !ok || len(cert.URIs) != 1 || cert.URIs[0].Scheme != uriScheme {
		return signer{}, wire.Errorf(wire.Untrusted, "not an Ed25519 certificate with one %s:// name", uriScheme)
	}
	p := Principal{Role: Role(cert.URIs[0].Host), Name: strings.TrimPrefix(cert.URIs[0].Path, "/")}
	if err := p.Validate(); err != nil {
		return signer{}, wire.Errorf(wire.Untrusted, "%w", err)
	}
	return signer{p, key, chains[0]}, nil
}
