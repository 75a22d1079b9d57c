package wire_test

import (
	"bytes"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/wire"
)

var messages = []any{
	wire.AllocRequest{},
	wire.AllocReply{},
	wire.RenewRequest{},
	wire.RenewReply{},
	wire.FreeRequest{},
	wire.QueryRequest{},
	wire.Leases{},
	wire.LeaseEvents{},
	wire.BindRequest{},
	wire.JoinRequest{},
	wire.LeaveRequest{},
	wire.LeaseRef{},
	wire.Resources{},
	wire.RemediateRequest{},
	wire.ProbeRequest{},
	wire.AuditChunk{},
	wire.EnrolRequest{},
	wire.EnrolReply{},
	wire.TokenRequest{},
	wire.TokenReply{},
	wire.Providers{},
	wire.Token{},
	wire.Revocation{},
	wire.Announcement{},
	wire.Volume{},
	wire.Solicitation{},
	wire.RestrictRequest{},
	wire.Restrictions{},
	wire.Checkup{},
}

func fill(t *rapid.T, v reflect.Value) {
	switch {
	case v.Type() == reflect.TypeFor[time.Time]():
		v.Set(reflect.ValueOf(time.Unix(0, rapid.Int64().Draw(t, "time"))))
	case v.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			if rapid.IntRange(0, 4).Draw(t, "present") > 0 {
				fill(t, field)
			}
		}
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(t, v.Elem())
	case v.Kind() == reflect.Slice:
		n := rapid.IntRange(0, 3).Draw(t, "length")
		v.Set(reflect.MakeSlice(v.Type(), n, n))
		fallthrough
	case v.Kind() == reflect.Array:
		for i := range v.Len() {
			fill(t, v.Index(i))
		}
	case v.Kind() == reflect.String:
		v.SetString(rapid.String().Draw(t, "string"))
	case v.Kind() == reflect.Bool:
		v.SetBool(rapid.Bool().Draw(t, "bool"))
	case v.CanInt():
		v.SetInt(rapid.Int64().Draw(t, "int"))
	default:
		v.SetUint(rapid.Uint64().Draw(t, "uint"))
	}
}

func TestEveryMessageSurvivesTheWireAndUnknownTLVs(t *testing.T) {
	for _, zero := range messages {
		typ := reflect.TypeOf(zero)
		t.Run(typ.Name(), rapid.MakeCheck(func(t *rapid.T) {
			want, got := reflect.New(typ), reflect.New(typ)
			fill(t, want.Elem())
			data, err := wire.Marshal(want.Interface())
			if err != nil {
				t.Fatal(err)
			}
			unknown := []byte{0x7f, 0xff, 0, 2, 1, 2}
			if err := wire.Unmarshal(slices.Concat(unknown, data, unknown), got.Interface()); err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(want.Interface(), got.Interface(), cmpopts.EquateEmpty()); diff != "" {
				t.Fatal(diff)
			}
		}))
	}
}

func TestBadPayloads(t *testing.T) {
	for text, want := range map[string]string{
		"0001 00":                             "truncated",
		"0001 0010 00":                        "claims 16 bytes",
		"0001 0001 00":                        "ID: malformed message: 1 bytes where 16 belong",
		"0002 0001 61  0002 0001 62":          "appears twice",
		"0002 0001 ff":                        "not UTF-8",
		"0005 0007  7fff 0000  0001 00":       "Pod: malformed message: truncated",
		"0007 0009" + strings.Repeat("00", 9): "9 bytes where 8 belong",
	} {
		err := wire.Unmarshal(unhex(t, text), new(wire.Token))
		check.Is(t, err, wire.Malformed)
		check.Says(t, err, want)
	}
	check.Is(t, wire.Unmarshal(bytes.Repeat([]byte{0, 1, 0, 0}, 1<<15), new(wire.Leases)), wire.TooLarge)
	_, err := wire.Marshal(wire.AuditChunk{Data: make([]byte, 1<<16)})
	check.Is(t, err, wire.TooLarge)
}

func TestBadFrames(t *testing.T) {
	for text, want := range map[string]error{
		"4643 01 00 0101 0000 00000000":    wire.Malformed,
		"4642 02 00 0101 0000 00000000":    wire.Unsupported,
		"4642 01 00 0101 0000 00100001":    wire.TooLarge, // With no payload sent.
		"4642 01 00 0101 0000 00000002 00": io.ErrUnexpectedEOF,
	} {
		_, err := wire.ReadFrame(bytes.NewReader(unhex(t, text)))
		check.Is(t, err, want)
	}
	check.Is(t, wire.WriteFrame(io.Discard, wire.Frame{Payload: make([]byte, wire.MaxPayload+1)}), wire.TooLarge)
}

// Whatever decodes must encode again, to bytes that decode to the same thing.
func FuzzFrame(f *testing.F) {
	for _, zero := range messages {
		var frame bytes.Buffer
		payload, err := wire.Marshal(zero)
		check.OK(f, err)
		check.OK(f, wire.WriteFrame(&frame, wire.Frame{Payload: payload}))
		f.Add(frame.Bytes())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		frame, err := wire.ReadFrame(bytes.NewReader(data))
		if err != nil {
			return
		}
		for _, zero := range messages {
			first, second := reflect.New(reflect.TypeOf(zero)).Interface(), reflect.New(reflect.TypeOf(zero)).Interface()
			if wire.Unmarshal(frame.Payload, first) != nil {
				continue
			}
			again, err := wire.Marshal(first)
			if wire.StatusOf(err) == wire.TooLarge { // Fields that were left out are now written.
				continue
			}
			check.OK(t, err)
			check.OK(t, wire.Unmarshal(again, second))
			check.Equal(t, second, first)
		}
	})
}
