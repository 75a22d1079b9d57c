package identity_test

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/identity"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Tokens, revocations and datagrams all come this way. No change to one passes for another message.
func FuzzSigned(f *testing.F) {
	ca, err := identity.NewCA()
	check.OK(f, err)
	self, err := identity.Enrol(f.Context(), "", ca.Trust(), ca.Enroller(identity.TheController()))
	check.OK(f, err)
	genuine := wire.Token{Holder: "n1"}
	signed, err := self.Sign("token", genuine)
	check.OK(f, err)
	encoded, err := wire.Marshal(signed)
	check.OK(f, err)
	f.Add(uint16(0), []byte{})
	f.Add(uint16(30), []byte("n2"))
	f.Fuzz(func(t *testing.T, at uint16, patch []byte) {
		data := append([]byte(nil), encoded...)
		copy(data[int(at)%len(data):], patch)
		var forged wire.Signed
		var token wire.Token
		if wire.Unmarshal(data, &forged) != nil {
			return
		}
		if signer, err := ca.Trust().Open("token", forged, &token); err == nil {
			check.Equal(t, []any{signer, token}, []any{identity.TheController(), genuine})
		}
	})
}
