package wire

import (
	"encoding/binary"
	"fmt"
	"reflect"
	"slices"
	"time"
	"unicode/utf8"
)

// maxRepeats keeps a frame of empty TLVs from decoding into a far larger slice of structs.
const maxRepeats = 1 << 14

// Unmarshal decodes what Marshal wrote into the struct that message points to.
// It skips TLVs that it does not know, and a missing TLV leaves its field zero.
// The result does not alias data.
func Unmarshal(data []byte, message any) error {
	v := reflect.ValueOf(message).Elem()
	v.SetZero()
	return decodeStruct(data, v)
}

func decodeStruct(data []byte, v reflect.Value) error {
	types := tlvTypes(v.Type())
	seen := make([]bool, len(types))
	for len(data) > 0 {
		typ, value, rest, err := cutTLV(data)
		if err != nil {
			return err
		}
		data = rest
		i := slices.Index(types, typ)
		if i < 0 {
			continue
		}
		if seen[i] && !repeated(v.Field(i).Type()) {
			return Errorf(Malformed, "TLV 0x%04x appears twice", typ)
		}
		seen[i] = true
		if err := decodeValue(value, v.Field(i)); err != nil {
			return fmt.Errorf("%s: %w", v.Type().Field(i).Name, err)
		}
	}
	return nil
}

func cutTLV(data []byte) (typ uint16, value, rest []byte, err error) {
	if len(data) < tlvHeaderSize {
		return 0, nil, nil, Errorf(Malformed, "truncated TLV header")
	}
	typ, length := binary.BigEndian.Uint16(data), int(binary.BigEndian.Uint16(data[2:]))
	if data = data[tlvHeaderSize:]; len(data) < length {
		return 0, nil, nil, Errorf(Malformed, "TLV 0x%04x claims %d bytes and has %d", typ, length, len(data))
	}
	return typ, data[:length], data[length:], nil
}

func decodeValue(data []byte, v reflect.Value) error {
	switch {
	case repeated(v.Type()):
		if v.Len() == maxRepeats {
			return Errorf(TooLarge, "more than %d entries", maxRepeats)
		}
		v.Grow(1)
		v.SetLen(v.Len() + 1)
		return decodeValue(data, v.Index(v.Len()-1))
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		return decodeValue(data, v.Elem())
	case v.Type() == timeType:
		nanos, err := decodeInteger(data, 8)
		t, _ := reflect.TypeAssert[*time.Time](v.Addr())
		*t = time.Unix(0, int64(nanos)).UTC()
		return err
	case v.Kind() == reflect.Struct:
		return decodeStruct(data, v)
	case v.Kind() == reflect.String:
		if !utf8.Valid(data) {
			return Errorf(Malformed, "string is not UTF-8")
		}
		v.SetString(string(data))
	case v.Kind() == reflect.Slice:
		v.SetBytes(append([]byte(nil), data...))
	default:
		return decodeFixed(data, v)
	}
	return nil
}

func checkSize(data []byte, want uintptr) error {
	if len(data) != int(want) {
		return Errorf(Malformed, "%d bytes where %d belong", len(data), want)
	}
	return nil
}

func decodeInteger(data []byte, size uintptr) (n uint64, _ error) {
	for _, b := range data {
		n = n<<8 | uint64(b)
	}
	return n, checkSize(data, size)
}

func decodeFixed(data []byte, v reflect.Value) error {
	if isByteArray(v) {
		copy(v.Bytes(), data)
		return checkSize(data, v.Type().Size())
	}
	n, err := decodeInteger(data, v.Type().Size())
	switch {
	case v.CanUint():
		v.SetUint(n)
	case v.CanInt():
		v.SetInt(int64(n))
	default:
		v.SetBool(n != 0)
	}
	return err
}
