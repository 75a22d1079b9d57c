// Package strict decodes the JSON that people write. Each error names the key at
// fault and says what is allowed there.
package strict

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"
)

// Text is a string that may be written as a bare number, so that its own parser
// gets to say what is wrong with "leaseTTL: 90".
type Text string

// UnmarshalJSON implements json.Unmarshaler.
func (t *Text) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*string)(t)) != nil {
		*t = Text(data)
	}
	return nil
}

// Unmarshal decodes an object into a struct. Keys match in any letter case, and an
// unknown or repeated key is an error. A null leaves the default in place.
func Unmarshal(data []byte, into any) error {
	return decode("", data, reflect.ValueOf(into).Elem())
}

func decode(path string, data json.RawMessage, v reflect.Value) error {
	_, custom := reflect.TypeAssert[json.Unmarshaler](v.Addr())
	switch {
	case string(data) == "null":
		return nil
	case !custom && v.Kind() == reflect.Struct:
		return decodeObject(path, data, v)
	case !custom && v.Kind() == reflect.Slice:
		return decodeList(path, data, v)
	}
	err := json.Unmarshal(data, v.Addr().Interface())
	if _, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return mismatch(path, data, describe(v.Type()))
	}
	if err != nil {
		return mismatch(path, data, err.Error())
	}
	return nil
}

func mismatch(path string, data json.RawMessage, want string) error {
	if path == "" {
		return fmt.Errorf("want %s at the top level", want)
	}
	return fmt.Errorf("%s is %.80s; want %s", path, data, want)
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Pointer:
		return describe(t.Elem())
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Map:
		return "an object"
	default:
		return "a whole number"
	}
}

func decodeList(path string, data json.RawMessage, v reflect.Value) error {
	var items []json.RawMessage
	if json.Unmarshal(data, &items) != nil {
		return mismatch(path, data, "a list")
	}
	v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
	for i, item := range items {
		if err := decode(fmt.Sprintf("%s[%d]", path, i), item, v.Index(i)); err != nil {
			return err
		}
	}
	return nil
}

func decodeObject(path string, data json.RawMessage, v reflect.Value) error {
	var keys []string
	for field := range v.Type().Fields() {
		keys = append(keys, field.Tag.Get("json"))
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	if open, err := decoder.Token(); err != nil && !errors.Is(err, io.EOF) {
		return err
	} else if open != json.Delim('{') {
		return mismatch(path, data, "an object with the keys "+strings.Join(keys, ", "))
	}
	if path != "" {
		path += "."
	}
	for seen := map[int]bool{}; decoder.More(); {
		var value json.RawMessage
		token, err := decoder.Token()
		if err == nil {
			err = decoder.Decode(&value)
		}
		if err != nil {
			return err
		}
		key := fmt.Sprint(token)
		i := slices.IndexFunc(keys, func(k string) bool { return strings.EqualFold(k, strings.TrimSpace(key)) })
		switch {
		case i < 0:
			return fmt.Errorf("unknown key %q; the keys are %s", path+key, strings.Join(keys, ", "))
		case seen[i]:
			return fmt.Errorf("%s is set twice", path+keys[i])
		}
		seen[i] = true
		if err := decode(path+keys[i], value, v.Field(i)); err != nil {
			return err
		}
	}
	return nil
}
