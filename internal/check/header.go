package check

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
)

// Header has the C compiler confirm the value of each constant expression.
func Header(t testing.TB, header string, facts map[string]uintptr) {
	t.Helper()
	compile := func(source string) ([]byte, error) {
		gcc := exec.CommandContext(t.Context(), "gcc", "-fsyntax-only", "-x", "c", "-")
		gcc.Stdin = strings.NewReader("#include <stddef.h>\n#include <" + header + ">\n" + source)
		return gcc.CombinedOutput()
	}
	if _, err := compile(""); err != nil {
		Skip(t, "needs gcc and <"+header+">")
	}
	var source strings.Builder
	for expression, value := range facts {
		fmt.Fprintf(&source, "_Static_assert((%s) == %d, \"\");\n", expression, value)
	}
	if output, err := compile(source.String()); err != nil {
		t.Fatalf("%v\n%s\n%s", err, output, &source)
	}
}
