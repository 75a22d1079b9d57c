package audit_test

import (
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

func TestARecordIsOneLineEvenAfterATornOne(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	check.OK(t, os.WriteFile(path, []byte(`{"time":`), 0o600))
	log, err := audit.Open(path, "p")
	check.OK(t, err)
	defer log.Close()
	check.OK(t, log.Write(audit.Record{Time: time.Unix(0, 0), Event: audit.Revoke, Holder: "h", Lease: wire.LeaseID{1}, Detail: "a\nb"}))

	reader, err := log.Reader()
	check.OK(t, err)
	got, err := io.ReadAll(reader)
	check.OK(t, err)
	check.Equal(t, string(got), `{"time":
{"time":"1970-01-01T00:00:00Z","event":"revoke","provider":"p","holder":"h","lease":"01000000000000000000000000000000","detail":"a\nb"}
`)
}
