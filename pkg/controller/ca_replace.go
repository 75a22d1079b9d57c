package controller

import (
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

// A CAStep is one of the three that replace a CA. After each, the controller must
// restart and the daemons catch up, so that no party ever meets a CA that it does not trust.
type CAStep string

// The steps, in order.
const (
	// AddCA makes a CA that is trusted, and does not issue yet.
	AddCA CAStep = "add"
	// SwitchCA has it issue. The old one is still trusted.
	SwitchCA CAStep = "switch"
	// DropCA forgets the old one.
	DropCA CAStep = "drop"
)

// ReplaceCA takes a step, in the Secret and the ConfigMap. It refuses one that is out of order.
func ReplaceCA(ctx context.Context, client kubernetes.Interface, namespace string, step CAStep) error {
	secrets := client.CoreV1().Secrets(namespace)
	secret, err := secrets.Get(ctx, caObject, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("CA Secret: %w", err)
	}
	if err := step.apply(secret.Data); err != nil {
		return err
	}
	ca, err := readCA(secret)
	if err != nil {
		return err
	}
	// The ConfigMap goes first: if the Secret does not follow, the step can be taken again.
	if err := publishTrust(ctx, client, namespace, string(ca.TrustPEM()), true); err != nil {
		return fmt.Errorf("CA ConfigMap: %w", err)
	}
	_, err = secrets.Update(ctx, secret, metav1.UpdateOptions{})
	return err
}

func (step CAStep) apply(keys map[string][]byte) error {
	due := AddCA
	switch {
	case len(keys[caKeyPair]) == 0:
		return errors.New("the CA Secret has no " + caKeyPair)
	case keys[caNext] != nil:
		due = SwitchCA
	case keys[caPrevious] != nil:
		due = DropCA
	}
	if step != due {
		return fmt.Errorf("the step is %q; of add, switch and drop, the next is %s", step, due)
	}
	switch step {
	case AddCA:
		fresh, err := newCASecret()
		if err != nil {
			return err
		}
		keys[caNext] = fresh.Data[caKeyPair]
	case SwitchCA:
		keys[caPrevious], keys[caKeyPair] = keys[caKeyPair], keys[caNext]
		delete(keys, caNext)
	case DropCA:
		delete(keys, caPrevious)
	}
	return nil
}
