package identity

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/url"
	"slices"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	caLifetime   = 20 * 365 * 24 * time.Hour
	leafLifetime = 30 * 24 * time.Hour
	// Certificates are backdated so that a slow clock accepts them.
	backdate = 10 * time.Minute
)

// A CA signs the certificates of one fabric.
type CA struct {
	keyPair
	// others are trusted beside it, while one CA replaces another.
	others []*x509.Certificate
}

// NewCA makes a CA with a fresh key.
func NewCA() (*CA, error) {
	public, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "fabricBIOS CA"},
		NotBefore:             time.Now().Add(-backdate),
		NotAfter:              time.Now().Add(caLifetime),
		KeyUsage:              x509.KeyUsageCertSign,
		IsCA:                  true,
		BasicConstraintsValid: true,
		MaxPathLenZero:        true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(der)
	return &CA{keyPair: keyPair{cert, key}}, err
}

// ParseCA reads what CA.PEM wrote.
func ParseCA(data []byte) (*CA, error) {
	pair, err := parseKeyPair(data)
	if err != nil {
		return nil, err
	}
	if !pair.cert.IsCA {
		return nil, wire.Errorf(wire.Invalid, "the certificate is not a CA's")
	}
	return &CA{keyPair: pair}, nil
}

// PEM returns the CA's certificate and private key.
func (ca *CA) PEM() ([]byte, error) { return ca.encode() }

// CertificatePEM returns the CA's certificate alone.
func (ca *CA) CertificatePEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.cert.Raw})
}

// Beside returns a CA that signs as this one, and also trusts another.
func (ca *CA) Beside(other *CA) *CA {
	return &CA{ca.keyPair, append(slices.Clone(ca.others), other.cert)}
}

// Trust returns the trust in this CA, and in any that it is Beside.
func (ca *CA) Trust() Trust { return newTrust(append([]*x509.Certificate{ca.cert}, ca.others...)) }

// TrustPEM returns the certificates of Trust.
func (ca *CA) TrustPEM() []byte {
	all := ca.CertificatePEM()
	for _, other := range ca.others {
		all = append(all, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: other.Raw})...)
	}
	return all
}

// Secret derives a secret that every holder of this CA shares.
func (ca *CA) Secret(purpose string) [32]byte {
	return sha256.Sum256(append(ca.key.Seed(), purpose...))
}

// Issue certifies the key of a PKCS #10 request as p. It ignores the names in the request.
func (ca *CA) Issue(p Principal, csr []byte) ([]byte, error) {
	if err := p.Validate(); err != nil {
		return nil, err
	}
	request, err := x509.ParseCertificateRequest(csr)
	if err == nil {
		err = request.CheckSignature()
	}
	if err != nil {
		return nil, wire.Errorf(wire.Invalid, "certificate request: %w", err)
	}
	if request.PublicKeyAlgorithm != x509.Ed25519 {
		return nil, wire.Errorf(wire.Invalid, "certificate request has an %v key; want Ed25519", request.PublicKeyAlgorithm)
	}
	return x509.CreateCertificate(rand.Reader, &x509.Certificate{
		URIs:        []*url.URL{p.uri()},
		NotBefore:   time.Now().Add(-backdate),
		NotAfter:    time.Now().Add(leafLifetime),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth, x509.ExtKeyUsageServerAuth},
	}, ca.cert, request.PublicKey, ca.key)
}

// Enroller enrols as p without a network, for those who hold the CA.
func (ca *CA) Enroller(p Principal) Enroller {
	return func(_ context.Context, csr []byte) ([]byte, error) { return ca.Issue(p, csr) }
}
