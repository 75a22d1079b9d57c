// Package config reads the daemons' YAML files.
package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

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
		data, err = yaml.YAMLToJSONStrict(data)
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

var _ json.Unmarshaler = (*Size)(nil)
