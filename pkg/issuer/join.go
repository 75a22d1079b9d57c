package issuer

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strings"
	"time"

	"fabricbios.io/fabricbios/internal/pace"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	enrolTimeout = 15 * time.Second
	enrolRetry   = 2 * time.Second
)

// InvitationPrefix starts the token of a wire.Invitation.
const InvitationPrefix = "invitation:"

// A Membership is how a daemon belongs to a fabric.
type Membership struct {
	Controller control.Peer
	Trust      identity.Trust
	// CredentialFile is read at each enrolment, because the kubelet rotates it.
	CredentialFile string
	// IdentityFile keeps the certificate and key across restarts.
	IdentityFile string
	Log          *slog.Logger
}

// Join returns the daemon's identity as want. It needs the controller only if no
// valid one is stored, and then waits for it until ctx ends.
func (m Membership) Join(ctx context.Context, want identity.Principal) (*identity.Self, error) {
	self, err := identity.Load(m.IdentityFile, m.Trust)
	switch {
	case err == nil && self.Principal() == want:
		return self, nil
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		m.Log.Warn("the stored identity is of no use; enrolling again", "err", err)
	}
	err = pace.Poll(ctx, enrolRetry, func() (err error) {
		if self, err = identity.Enrol(ctx, m.IdentityFile, m.Trust, m.Enrol); err != nil && ctx.Err() == nil {
			m.Log.Warn("waiting to enrol", "err", err)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if self.Principal() != want {
		return nil, fmt.Errorf("the credential in %s is that of %s, not %s", m.CredentialFile, self.Principal(), want)
	}
	return self, nil
}

// Enrol is the identity.Enroller that asks the controller.
func (m Membership) Enrol(ctx context.Context, csr []byte) ([]byte, error) {
	credential, err := os.ReadFile(m.CredentialFile)
	if err != nil {
		return nil, err
	}
	return m.ask(ctx, control.NewAnonymousClient(m.Trust), wire.Enrol, wire.EnrolRequest{Credential: strings.TrimSpace(string(credential)), CSR: csr})
}

// Renewer is Enrol for a daemon that has joined. One that came by invitation has
// spent its token, and shows its certificate instead.
func (m Membership) Renewer(self *identity.Self) identity.Enroller {
	return func(ctx context.Context, csr []byte) ([]byte, error) {
		credential, err := os.ReadFile(m.CredentialFile)
		if errors.Is(err, fs.ErrNotExist) || strings.Contains(string(credential), InvitationPrefix) {
			return m.ask(ctx, control.NewClient(self), wire.Reenrol, wire.EnrolRequest{CSR: csr})
		}
		return m.Enrol(ctx, csr)
	}
}

func (m Membership) ask(ctx context.Context, client *control.Client, op wire.Operation[wire.EnrolRequest, wire.EnrolReply], r wire.EnrolRequest) ([]byte, error) {
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, enrolTimeout)
	defer cancel()
	reply, err := control.Call(ctx, client, m.Controller, op, r)
	return reply.Certificate, err
}
