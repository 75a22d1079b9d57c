// Package config reads the daemons' YAML files.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	goyaml "go.yaml.in/yaml/v2"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"fabricbios.io/fabricbios/internal/strict"
)

const maxFile = 1 << 20

// load decodes a file over the defaults in into, and validates the result. With no
// path it validates the defaults.
func load(path string, into interface{ validate() error }) error {
	if path == "" {
		return into.validate()
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if err == nil && len(data) > maxFile {
		err = fmt.Errorf("larger than the limit of %d bytes", maxFile)
	}
	if err == nil {
		data, err = toJSON(data)
	}
	if err == nil {
		err = strict.Unmarshal(data, into)
	}
	if err == nil {
		err = into.validate()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// toJSON refuses a second document, which the conversion would silently drop.
func toJSON(data []byte) ([]byte, error) {
	decoder := goyaml.NewDecoder(bytes.NewReader(data))
	for n := 0; ; n++ {
		var document any
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return yaml.YAMLToJSONStrict(data)
		case err != nil:
			return nil, err
		case n > 0 && document != nil:
			return nil, errors.New("there are settings after a --- line; want one YAML document")
		}
	}
}

// A Size is a number of bytes, written as a Kubernetes quantity.
type Size uint64

const maxSize = 1 << 60

// UnmarshalJSON implements json.Unmarshaler.
func (s *Size) UnmarshalJSON(data []byte) error {
	text := strings.NewReplacer(`"`, "", " ", "").Replace(string(data))
	quantity, err := resource.ParseQuantity(text)
	// The suffix m means thousandths, and nobody who types it means that.
	if err != nil || strings.HasSuffix(text, "m") || quantity.Sign() < 0 || quantity.CmpInt64(maxSize) > 0 || quantity.CmpInt64(quantity.Value()) != 0 {
		return errors.New("a whole number of bytes, such as 64Mi or 2Gi")
	}
	*s = Size(quantity.Value())
	return nil
}
