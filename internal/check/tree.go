package check

import (
	"io/fs"
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

// Tree writes files into a new directory. A text of "-> TARGET" makes a link.
func Tree(t testing.TB, files map[string]string) (dir string) {
	t.Helper()
	tree := fstest.MapFS{}
	for path, text := range files {
		target, link := strings.CutPrefix(text, "-> ")
		if tree[path] = (&fstest.MapFile{Data: []byte(target)}); link {
			tree[path].Mode = fs.ModeSymlink
		}
	}
	dir = t.TempDir()
	OK(t, os.CopyFS(dir, tree))
	return dir
}
