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
	client := control.NewAnonymousClient(m.Trust)
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, enrolTimeout)
	defer cancel()
	reply, err := control.Call(ctx, client, m.Controller, wire.Enrol, wire.EnrolRequest{Credential: strings.TrimSpace(string(credential)), CSR: csr})
	return reply.Certificate, err
}
