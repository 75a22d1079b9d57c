package controller_test

import (
	"os"
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/control"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/issuer"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestAnInvitationAdmitsOneProviderOnce(t *testing.T) {
	c := newCluster(t, inZone("n1", "a"))
	records := c.api.CoreV1().ConfigMaps("fabricbios")
	m := issuer.Membership{Controller: c.Peer(), Trust: c.CA.Trust(), CredentialFile: filepath.Join(t.TempDir(), "token")}
	invite := func(role identity.Role, name string) (string, error) {
		invitation, err := control.Call(t.Context(), c.Member(t, role, "test").Client, c.Peer(), wire.ProviderInvite, wire.InviteRequest{Name: name})
		return invitation.Token, err
	}
	token := func(name string) string {
		token, err := invite(identity.Operator, name)
		check.OK(t, err)
		return token
	}
	enrol := func(token string) (*identity.Self, error) {
		check.OK(t, os.WriteFile(m.CredentialFile, []byte(token+"\r\n"), 0o600))
		return identity.Enrol(t.Context(), "", m.Trust, m.Enrol)
	}

	_, err := invite(identity.Operator, "n1")
	check.Says(t, err, "name of a node")
	_, err = invite(identity.Agent, "shelf")
	check.Is(t, err, wire.Forbidden)

	replaced, good, expired, overtaken := token("shelf"), token("shelf"), token("late"), token("n3")
	record, err := records.Get(t.Context(), "invitation-late", metav1.GetOptions{})
	check.OK(t, err)
	record.Data["notAfter"] = "2020-01-01T00:00:00Z"
	_, err = records.Update(t.Context(), record, metav1.UpdateOptions{})
	check.OK(t, err)
	check.OK(t, c.api.Tracker().Add(inZone("n3", "a")))
	for _, bad := range []string{replaced, expired, overtaken, good + "X", issuer.InvitationPrefix + "../x:y"} {
		_, err := enrol(bad)
		check.Is(t, err, wire.Forbidden)
	}
	self, err := enrol(good)
	check.OK(t, err)
	check.Equal(t, self.Principal(), identity.Principal{Role: identity.Provider, Name: "shelf"})
	_, err = enrol(good)
	check.Says(t, err, "used")

	renewed, err := identity.Enrol(t.Context(), "", m.Trust, m.Renewer(self))
	check.OK(t, err)
	check.Equal(t, renewed.Principal(), self.Principal())
	check.OK(t, records.Delete(t.Context(), "provider-shelf", metav1.DeleteOptions{}))
	for _, stranger := range []*identity.Self{self, c.Member(t, identity.Provider, "n1").Self} {
		_, err = identity.Enrol(t.Context(), "", m.Trust, m.Renewer(stranger))
		check.Is(t, err, wire.Forbidden)
	}
}
