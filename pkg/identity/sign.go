package identity

import (
	"crypto/ed25519"
	"crypto/x509"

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
	cert, err := x509.ParseCertificate(signed.Certificate)
	if err != nil {
		return Principal{}, wire.Errorf(wire.Untrusted, "signer of the %s: %w", purpose, err)
	}
	signer, err := t.Verify(cert)
	if err != nil {
		return Principal{}, err
	}
	if err := cert.CheckSignature(x509.PureEd25519, signedBytes(purpose, signed.Body), signed.Signature); err != nil {
		return Principal{}, wire.Errorf(wire.BadSignature, "%s did not sign this %s", signer, purpose)
	}
	return signer, wire.Unmarshal(signed.Body, message)
}
