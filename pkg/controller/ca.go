package controller

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"fabricbios.io/fabricbios/pkg/identity"
)

// The Secret and the ConfigMap share this name. Helm owns neither, so both survive an uninstall.
const (
	caObject  = "fabricbios-ca"
	caKeyPair = "ca.pem"
	// While the CA is replaced, the Secret also has one of these, which is trusted but does not issue.
	caNext, caPrevious = "next.pem", "previous.pem"
	caTrustKey         = "ca.crt"
)

// EnsureCA returns the fabric's CA, which it makes the first time, and sees that the
// ConfigMap that the daemons mount has its certificate.
func EnsureCA(ctx context.Context, client kubernetes.Interface, namespace string) (*identity.CA, error) {
	secrets := client.CoreV1().Secrets(namespace)
	secret, err := secrets.Get(ctx, caObject, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		if secret, err = newCASecret(); err == nil {
			secret, err = secrets.Create(ctx, secret, metav1.CreateOptions{})
		}
	}
	if apierrors.IsAlreadyExists(err) {
		secret, err = secrets.Get(ctx, caObject, metav1.GetOptions{})
	}
	if err != nil {
		return nil, fmt.Errorf("CA Secret: %w", err)
	}
	ca, err := readCA(secret)
	if err != nil {
		return nil, err
	}
	if err := publishTrust(ctx, client, namespace, string(ca.TrustPEM()), false); err != nil {
		return nil, fmt.Errorf("CA ConfigMap: %w", err)
	}
	return ca, nil
}

func readCA(secret *corev1.Secret) (ca *identity.CA, _ error) {
	for _, key := range []string{caKeyPair, caNext, caPrevious} {
		if ca != nil && secret.Data[key] == nil {
			continue
		}
		switch parsed, err := identity.ParseCA(secret.Data[key]); {
		case err != nil:
			return nil, fmt.Errorf("key %s of Secret %s/%s: %w", key, secret.Namespace, caObject, err)
		case ca == nil:
			ca = parsed
		default:
			ca = ca.Beside(parsed)
		}
	}
	return ca, nil
}

func newCASecret() (*corev1.Secret, error) {
	ca, err := identity.NewCA()
	if err != nil {
		return nil, err
	}
	pair, err := ca.PEM()
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: caObject}, Data: map[string][]byte{caKeyPair: pair}}, err
}

// publishTrust leaves other certificates in the ConfigMap, unless these are to be alone.
func publishTrust(ctx context.Context, client kubernetes.Interface, namespace, certificate string, alone bool) error {
	configMaps := client.CoreV1().ConfigMaps(namespace)
	want := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: caObject}, Data: map[string]string{caTrustKey: certificate}}
	have, err := configMaps.Get(ctx, caObject, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		if _, err = configMaps.Create(ctx, want, metav1.CreateOptions{}); apierrors.IsAlreadyExists(err) { // Another replica was quicker.
			return nil
		}
	case err == nil && (alone || !strings.Contains(have.Data[caTrustKey], certificate)):
		have.Data = want.Data
		_, err = configMaps.Update(ctx, have, metav1.UpdateOptions{})
	}
	return err
}
