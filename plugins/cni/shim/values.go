package shim

import (
	"fmt"
	"net"
	"slices"
	"strings"
)

// values reads settings as people type them, and keeps the first fault. Each method
// returns nil for a setting that is absent.
type values struct{ err error }

func (v *values) fail(format string, args ...any) {
	if v.err == nil {
		v.err = fmt.Errorf(format, args...)
	}
}

func (v *values) number(key string, n *int, most int) *uint32 {
	if n == nil {
		return nil
	}
	if *n < 0 || *n > most {
		v.fail("%s is %d; want 0 to %d", key, *n, most)
	}
	return new(uint32(*n))
}

// choice returns the position of text among the choices.
func (v *values) choice(key, text string, choices ...string) *uint8 {
	if text == "" {
		return nil
	}
	i := slices.Index(choices, strings.ToLower(strings.TrimSpace(text)))
	if i < 0 {
		v.fail("%s is %q; want one of %s", key, text, strings.Join(choices, ", "))
		return nil
	}
	return new(uint8(i))
}

func (v *values) mac(text string) *[6]byte {
	if text == "" {
		return nil
	}
	mac, err := net.ParseMAC(strings.TrimSpace(text))
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 || [6]byte(mac) == [6]byte{} {
		v.fail(`mac is %q; want a unicast address such as "02:00:00:00:00:01"`, text)
		return nil
	}
	return (*[6]byte)(mac)
}
