package controller

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/issuer"
	"fabricbios.io/fabricbios/pkg/wire"
)

// A provider outside the cluster enrols once, by invitation. From then on its
// certificate gets it the next one, for as long as its record stands.

const (
	invitationLife       = time.Hour
	digestKey, expiryKey = "sha256", "notAfter"
)

func digest(secret string) string {
	sum := sha256.Sum256([]byte(secret))
	return hex.EncodeToString(sum[:])
}

func (c *Controller) checkOutsider(ctx context.Context, name string) error {
	if err := wire.ValidateLabel("the provider's name", name); err != nil {
		return err
	}
	switch _, err := c.cfg.Kube.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}); {
	case err == nil:
		return wire.Errorf(wire.Forbidden, "%q is the name of a node", name)
	case !apierrors.IsNotFound(err):
		return wire.Errorf(wire.Unavailable, "look for a node named %q: %w", name, err)
	}
	return nil
}

// invite replaces any earlier invitation of the name.
func (c *Controller) invite(ctx context.Context, caller identity.Principal, r wire.InviteRequest) (wire.Invitation, error) {
	if err := c.checkOutsider(ctx, r.Name); err != nil {
		return wire.Invitation{}, err
	}
	secret, notAfter := rand.Text(), time.Now().Add(invitationLife).Truncate(time.Second)
	for {
		record, err := c.remember(ctx, invitationRecord, r.Name, map[string]string{digestKey: digest(secret), expiryKey: notAfter.UTC().Format(time.RFC3339)})
		if err == nil && record.Data[digestKey] == digest(secret) {
			c.cfg.Log.Info("invited a provider", "name", r.Name, "by", caller)
			return wire.Invitation{Token: issuer.InvitationPrefix + r.Name + ":" + secret, NotAfter: notAfter}, nil
		}
		if err == nil {
			_, err = c.forget(ctx, record)
		}
		if err != nil {
			return wire.Invitation{}, err
		}
	}
}

func (c *Controller) admitInvited(ctx context.Context, invitation string) (identity.Principal, error) {
	refusal := wire.Errorf(wire.Forbidden, "the invitation is unknown, used or expired; make another with fabricctl provider invite")
	name, secret, _ := strings.Cut(invitation, ":")
	if wire.ValidateLabel("name", name) != nil {
		return identity.Principal{}, refusal
	}
	record, err := c.recall(ctx, invitationRecord, name)
	if record == nil {
		return identity.Principal{}, cmp.Or(err, refusal)
	}
	if notAfter, _ := time.Parse(time.RFC3339, record.Data[expiryKey]); record.Data[digestKey] != digest(secret) || time.Now().After(notAfter) {
		return identity.Principal{}, refusal
	}
	if err := c.checkOutsider(ctx, name); err != nil {
		return identity.Principal{}, err
	}
	if _, err := c.remember(ctx, outsiderRecord, name, nil); err != nil {
		return identity.Principal{}, err
	}
	if first, err := c.forget(ctx, record); !first {
		return identity.Principal{}, cmp.Or(err, refusal)
	}
	return identity.Principal{Role: identity.Provider, Name: name}, nil
}

func (c *Controller) reenrol(ctx context.Context, caller identity.Principal, r wire.EnrolRequest) (wire.EnrolReply, error) {
	if err := c.checkOutsider(ctx, caller.Name); err != nil {
		return wire.EnrolReply{}, err
	}
	if record, err := c.recall(ctx, outsiderRecord, caller.Name); record == nil {
		return wire.EnrolReply{}, cmp.Or(err, wire.Errorf(wire.Forbidden, "%s is no member: there is no ConfigMap %s", caller, outsiderRecord.of(caller.Name)))
	}
	certificate, err := c.cfg.CA.Issue(caller, r.CSR)
	return wire.EnrolReply{Certificate: certificate}, err
}
