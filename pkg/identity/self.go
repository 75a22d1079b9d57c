package identity

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	renewAfter = 24 * time.Hour
	renewRetry = time.Minute
)

// An Enroller turns a PKCS #10 request into a certificate, both in DER.
type Enroller func(ctx context.Context, csr []byte) ([]byte, error)

// Self is this process's own identity. Its principal is fixed and its key rotates.
type Self struct {
	principal Principal
	trust     Trust
	path      string
	pair      atomic.Pointer[keyPair]
}

// Load reads an identity that trust accepts now.
func Load(path string, trust Trust) (*Self, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	pair, err := parseKeyPair(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	s := &Self{trust: trust, path: path}
	if s.principal, err = trust.Verify(pair.cert); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	s.pair.Store(&pair)
	return s, nil
}

// Enrol obtains a new identity, and keeps it at path unless that is empty.
func Enrol(ctx context.Context, path string, trust Trust, enrol Enroller) (*Self, error) {
	s := &Self{trust: trust, path: path}
	if err := s.rotate(ctx, enrol); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Self) rotate(ctx context.Context, enrol Enroller) error {
	pair, err := certify(ctx, enrol)
	if err != nil {
		return err
	}
	principal, err := s.trust.Verify(pair.cert)
	switch {
	case err != nil:
		return err
	case s.pair.Load() == nil:
		s.principal = principal
	case principal != s.principal:
		return wire.Errorf(wire.Conflict, "%s was issued a certificate for %s", s.principal, principal)
	}
	if err := s.save(pair); err != nil {
		return err
	}
	s.pair.Store(&pair)
	return nil
}

func certify(ctx context.Context, enrol Enroller) (keyPair, error) {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return keyPair{}, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return keyPair{}, err
	}
	der, err := enrol(ctx, csr)
	if err != nil {
		return keyPair{}, fmt.Errorf("enrol: %w", err)
	}
	cert, err := x509.ParseCertificate(der)
	return keyPair{cert, key}, err
}

func (s *Self) save(pair keyPair) error {
	if s.path == "" {
		return nil
	}
	data, err := pair.encode()
	if err != nil {
		return err
	}
	return atomicfile.Write(s.path, data, 0o600)
}

// Renew replaces the key and certificate daily, and when another CA has begun to issue, until ctx ends.
func (s *Self) Renew(ctx context.Context, enrol Enroller, log *slog.Logger) {
	for pace.Sleep(ctx, renewRetry) {
		if time.Since(s.pair.Load().cert.NotBefore) < renewAfter && s.Issuer() == s.trust.Authorities()[0] {
			continue
		}
		if err := s.rotate(ctx, enrol); err != nil && ctx.Err() == nil {
			log.Warn("cannot renew the certificate", "as", s.principal, "expires", s.pair.Load().cert.NotAfter, "err", err)
		}
	}
}

// Issuer returns the key ID of the CA that signed the current certificate.
func (s *Self) Issuer() string { return hex.EncodeToString(s.pair.Load().cert.AuthorityKeyId) }

// Principal returns who this process is.
func (s *Self) Principal() Principal { return s.principal }

// Trust returns whom this process believes.
func (s *Self) Trust() Trust { return s.trust }

// TLSCertificate returns the current certificate and key.
func (s *Self) TLSCertificate() *tls.Certificate {
	pair := s.pair.Load()
	return &tls.Certificate{Certificate: [][]byte{pair.cert.Raw}, PrivateKey: pair.key, Leaf: pair.cert}
}
