package wire

import (
	"encoding/binary"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"time"
)

const tlvHeaderSize = 4

var timeType = reflect.TypeFor[time.Time]()

// Marshal encodes a struct as one TLV for each field, typed by the field's `tlv`
// tag. A slice repeats its TLV and a struct nests. Nil pointers, zero times and
// empty strings, slices and byte strings are left out.
func Marshal(message any) ([]byte, error) {
	v := reflect.Indirect(reflect.ValueOf(message))
	if !v.CanAddr() { // An array's bytes can be had only by address.
		held := reflect.New(v.Type()).Elem()
		held.Set(v)
		v = held
	}
	return appendStruct(make([]byte, 0, 256), v)
}

func appendStruct(b []byte, v reflect.Value) (_ []byte, err error) {
	for i, typ := range tlvTypes(v.Type()) {
		if b, err = appendField(b, typ, v.Field(i)); err != nil {
			return nil, fmt.Errorf("%s: %w", v.Type().Field(i).Name, err)
		}
	}
	return b, nil
}

func appendField(b []byte, typ uint16, v reflect.Value) (_ []byte, err error) {
	switch {
	case repeated(v.Type()):
		for i := 0; i < v.Len() && err == nil; i++ {
			b, err = appendTLV(b, typ, v.Index(i))
		}
		return b, err
	case absent(v):
		return b, nil
	default:
		return appendTLV(b, typ, reflect.Indirect(v))
	}
}

func appendTLV(b []byte, typ uint16, v reflect.Value) ([]byte, error) {
	start := len(b) + tlvHeaderSize
	b, err := appendValue(append(binary.BigEndian.AppendUint16(b, typ), 0, 0), v)
	if err != nil {
		return nil, err
	}
	length := len(b) - start
	if length > math.MaxUint16 {
		return nil, Errorf(TooLarge, "value of %d bytes; the limit is %d", length, math.MaxUint16)
	}
	binary.BigEndian.PutUint16(b[start-2:], uint16(length))
	return b, nil
}

func appendValue(b []byte, v reflect.Value) ([]byte, error) {
	switch {
	case v.Type() == timeType:
		t, _ := reflect.TypeAssert[time.Time](v)
		return binary.BigEndian.AppendUint64(b, uint64(t.UnixNano())), nil
	case v.Kind() == reflect.Struct:
		return appendStruct(b, v)
	case v.Kind() == reflect.String:
		return append(b, strings.ToValidUTF8(v.String(), "\uFFFD")...), nil
	case v.Kind() == reflect.Slice:
		return append(b, v.Bytes()...), nil
	case v.CanUint():
		return appendInteger(b, v.Uint(), v.Type().Size()), nil
	case v.CanInt():
		return appendInteger(b, uint64(v.Int()), v.Type().Size()), nil
	case isByteArray(v):
		return append(b, v.Bytes()...), nil
	default:
		return binary.Append(b, binary.BigEndian, v.Interface())
	}
}

func appendInteger(b []byte, n uint64, size uintptr) []byte {
	var whole [8]byte
	binary.BigEndian.PutUint64(whole[:], n)
	return append(b, whole[8-size:]...)
}

func isByteArray(v reflect.Value) bool {
	return v.Kind() == reflect.Array && v.Type().Elem().Kind() == reflect.Uint8
}

func repeated(t reflect.Type) bool {
	return t.Kind() == reflect.Slice && t.Elem().Kind() != reflect.Uint8
}

func absent(v reflect.Value) bool {
	if v.Kind() == reflect.String || v.Kind() == reflect.Slice {
		return v.Len() == 0
	}
	return (v.Kind() == reflect.Pointer || v.Type() == timeType) && v.IsZero()
}

var tlvTypeCache sync.Map // reflect.Type to []uint16

// tlvTypes returns the TLV type of each field of a struct.
func tlvTypes(t reflect.Type) []uint16 {
	cached, _ := tlvTypeCache.Load(t)
	if types, ok := cached.([]uint16); ok {
		return types
	}
	types := make([]uint16, t.NumField())
	for i := range types {
		typ, err := strconv.ParseUint(t.Field(i).Tag.Get("tlv"), 0, 16)
		if err != nil {
			panic(fmt.Sprintf("wire: %s.%s needs a tlv tag", t, t.Field(i).Name))
		}
		types[i] = uint16(typ)
	}
	tlvTypeCache.Store(t, types)
	return types
}
