package wire_test

import (
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

// What a parser accepts must print as text that it reads the same, and be safe in a path.
func FuzzNames(f *testing.F) {
	for _, text := range []string{"AF:06.0", "0000:af:06.0", "default/v", "n1/default/v", "n1/../v", " 90 S", strings.Repeat("aB", 16)} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		roundTrip(t, text, wire.ParsePCIAddress)
		roundTrip(t, text, wire.ParseVolumeHandle)
		roundTrip(t, text, func(text string) (id wire.LeaseID, err error) {
			err = id.UnmarshalText([]byte(text))
			return id, err
		})
		if name, err := wire.ParseVolumeName(text); err == nil && strings.ContainsAny(name.Pool+name.Name, "/.\x00 ,") {
			t.Errorf("accepted %q", text)
		}
		if terms, err := wire.ParseTerms(text, ""); err == nil {
			check.OK(t, terms.Validate())
		}
	})
}

func roundTrip[T interface{ String() string }](t *testing.T, text string, parse func(string) (T, error)) {
	t.Helper()
	if first, err := parse(text); err == nil {
		second, err := parse(first.String())
		check.OK(t, err)
		check.Equal(t, second, first)
	}
}
