package identity

import (
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"

	"fabricbios.io/fabricbios/pkg/wire"
)

// A keyPair is stored as one PEM file, so that one rename replaces both halves.
type keyPair struct {
	cert *x509.Certificate
	key  ed25519.PrivateKey
}

func parseKeyPair(data []byte) (keyPair, error) {
	pair, err := tls.X509KeyPair(data, data)
	if err != nil {
		return keyPair{}, wire.Errorf(wire.Invalid, "%w", err)
	}
	key, ok := pair.PrivateKey.(ed25519.PrivateKey)
	if !ok {
		return keyPair{}, wire.Errorf(wire.Invalid, "the private key is not Ed25519")
	}
	return keyPair{pair.Leaf, key}, nil
}

func (p keyPair) encode() ([]byte, error) {
	key, err := x509.MarshalPKCS8PrivateKey(p.key)
	if err != nil {
		return nil, err
	}
	return append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.cert.Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), nil
}
