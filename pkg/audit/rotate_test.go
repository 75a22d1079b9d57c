package audit_test

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
)

// open returns a log that rotates after every second record, and keeps two earlier files.
func open(t *testing.T, dir string) *audit.Log {
	t.Helper()
	log, err := audit.Open(filepath.Join(dir, "audit.jsonl"), "p")
	check.OK(t, err)
	t.Cleanup(func() { log.Close() })
	log.SetRotation(audit.Rotation{FileSize: 120, Files: 2})
	return log
}

func write(t *testing.T, log *audit.Log, from, to int) {
	t.Helper()
	for n := from; n <= to; n++ {
		check.OK(t, log.Write(audit.Record{Detail: strconv.Itoa(n)}))
	}
}

func reader(t *testing.T, log *audit.Log) io.Reader {
	t.Helper()
	r, err := log.Reader()
	check.OK(t, err)
	return r
}

func details(t *testing.T, r io.Reader) (all string) {
	t.Helper()
	for decoder := json.NewDecoder(r); ; {
		var record audit.Record
		err := decoder.Decode(&record)
		if errors.Is(err, io.EOF) {
			return all
		}
		check.OK(t, err)
		all += record.Detail
	}
}

func TestRotationKeepsTheNewestInOrderAcrossARestart(t *testing.T) {
	dir := check.Tree(t, map[string]string{"audit.jsonl.1": "logrotate's"})
	write(t, open(t, dir), 1, 5)
	log := open(t, dir)
	check.Equal(t, details(t, reader(t, log)), "12345")
	write(t, log, 6, 9)
	check.Equal(t, details(t, reader(t, log)), "56789")
	names, err := fs.Glob(os.DirFS(dir), "*")
	check.OK(t, err)
	check.Equal(t, names, []string{"audit.jsonl", "audit.jsonl.000003", "audit.jsonl.000004", "audit.jsonl.1"})
}

func TestAReaderOutlastsARotationAndReportsAGap(t *testing.T) {
	log := open(t, t.TempDir())
	write(t, log, 1, 3)
	prompt, late := reader(t, log), reader(t, log)
	write(t, log, 4, 5)
	check.Equal(t, details(t, prompt), "123")
	write(t, log, 6, 6)
	_, err := io.ReadAll(late)
	check.Is(t, err, fs.ErrNotExist)
}

func TestAFailedRotationIsReportedAndLosesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	check.OK(t, os.Mkdir(dir, 0o700))
	log := open(t, dir)
	write(t, log, 1, 1)
	check.OK(t, os.Rename(dir, dir+".away"))
	check.Says(t, log.Write(audit.Record{Detail: "2"}), "rotate")
	check.OK(t, os.Rename(dir+".away", dir))
	write(t, log, 3, 4)
	check.Equal(t, details(t, reader(t, log)), "1234")
}
