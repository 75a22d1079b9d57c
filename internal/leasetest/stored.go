package leasetest

import (
	"os"
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/ledger"
	"fabricbios.io/fabricbios/pkg/wire"
)

// Stored returns a copy of testdata/stored, whose files every later release must open. Add to them, and change none.
func Stored(t *testing.T) (dir string) {
	t.Helper()
	root, err := os.Getwd()
	check.OK(t, err)
	for _, err := os.Stat(filepath.Join(root, "go.mod")); err != nil && root != "/"; _, err = os.Stat(filepath.Join(root, "go.mod")) {
		root = filepath.Dir(root)
	}
	dir = t.TempDir()
	check.OK(t, os.CopyFS(dir, os.DirFS(filepath.Join(root, "testdata/stored"))))
	return dir
}

// StoredIntent decodes the intent of the stored lease on a resource.
func StoredIntent[Intent any](t *testing.T, resource wire.ResourceID) (intent Intent) {
	t.Helper()
	records, err := ledger.Read(Stored(t))
	check.OK(t, err)
	for _, value := range records {
		var r ledger.Record
		if check.OK(t, wire.Unmarshal(value, &r)); r.Lease.Resource == resource {
			check.OK(t, wire.Unmarshal(r.Intent, &intent))
			return intent
		}
	}
	t.Fatalf("no stored lease on %s", resource)
	return intent
}
