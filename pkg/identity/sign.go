package identity

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"slices"
	"sync"
	"time"

	"fabricbios.io/fabricbios/pkg/wire"
)

// signedBytes prefixes the purpose, so that one kind of message cannot pass for another.
func signedBytes(purpose string, body []byte) []byte {
	return append([]byte("fabricbios/1 "+purpose+"\x00"), body...)
}

// Sign encodes and signs a message for one purpose.
func (s *Self) Sign(purpose string, message any) (wire.Signed, error) {
	body, err := wire.Marshal(message)
	if err != nil {
		return wire.Signed{}, err
	}
	pair := s.pair.Load()
	return wire.Signed{Body: body, Certificate: pair.cert.Raw, Signature: ed25519.Sign(pair.key, signedBytes(purpose, body))}, nil
}

// Open verifies what Self.Sign made, decodes it into message, and returns the signer.
func (t Trust) Open(purpose string, signed wire.Signed, message any) (Principal, error) {
	if len(signed.Signature) == 0 || len(signed.Certificate) == 0 {
		return Principal{}, wire.Errorf(wire.BadSignature, "the %s is not signed", purpose)
	}
	if t.roots == nil {
		return Principal{}, errNoCA
	}
	signer, err := t.roots.Load().signer(purpose, signed.Certificate)
	if err != nil {
		return Principal{}, err
	}
	if !ed25519.Verify(signer.key, signedBytes(purpose, signed.Body), signed.Signature) {
		return Principal{}, wire.Errorf(wire.BadSignature, "%s did not sign this %s", signer, purpose)
	}
	return signer.Principal, wire.Unmarshal(signed.Body, message)
}

// A signer is what a certificate proves for as long as all of its chain is valid.
type signer struct {
	Principal
	key   ed25519.PublicKey
	chain []*x509.Certificate
}

// signers remembers certificates, since checking one costs more than checking the signature beside it.
type signers struct {
	mu    sync.Mutex
	known map[string]signer
}

const maxSigners = 256

func (r *roots) signer(purpose string, der []byte) (signer, error) {
	r.signers.mu.Lock()
	s, ok := r.signers.known[string(der)]
	r.signers.mu.Unlock()
	now := time.Now()
	if ok && !slices.ContainsFunc(s.chain, func(c *x509.Certificate) bool { return now.Before(c.NotBefore) || now.After(c.NotAfter) }) {
		return s, nil
	}
	cert, err := x509.ParseCertificate(bytes.Clone(der))
	if err != nil {
		return signer{}, wire.Errorf(wire.Untrusted, "signer of the %s: %w", purpose, err)
	}
	if s, err = r.verify(cert); err != nil {
		return signer{}, err
	}
	r.signers.mu.Lock()
	defer r.signers.mu.Unlock()
	if len(r.signers.known)%maxSigners == 0 { // It is new, or full.
		r.signers.known = map[string]signer{}
	}
	r.signers.known[string(der)] = s
	return s, nil
}
