package cni

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"fabricbios.io/fabricbios/internal/atomicfile"
)

// Install puts the CNI binary in a runtime's plugin directory. It goes by rename,
// because the runtime may be running the old one.
func Install(binary, dir string) error {
	want, err := os.ReadFile(binary)
	if err != nil {
		return fmt.Errorf("install the CNI plugin: %w", err)
	}
	path := filepath.Join(dir, "fabricbios")
	if have, err := os.ReadFile(path); err == nil && bytes.Equal(have, want) {
		return nil
	}
	if err := atomicfile.Write(path, want, 0o755); err != nil {
		return fmt.Errorf("install the CNI plugin: %w", err)
	}
	return nil
}
