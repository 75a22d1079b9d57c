// Package check holds the few assertions that the tests share.
package check

import (
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// OK ends the test on an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Is ends the test unless err matches want.
func Is(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

// Says ends the test unless there is an error with every one of the texts.
func Says(t testing.TB, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Fatalf("got error %v, want one with %q", err, text)
		}
	}
}

// Equal ends the test unless the values are equal. An empty slice equals a nil one.
func Equal[T any](t testing.TB, got, want T, options ...cmp.Option) {
	t.Helper()
	if diff := cmp.Diff(want, got, append(options, cmpopts.EquateEmpty())...); diff != "" {
		t.Fatalf("(-want +got)\n%s", diff)
	}
}

// Eventually repeats try until it returns true. The limit is only there to end a test that fails.
func Eventually(t testing.TB, what string, try func() bool) {
	t.Helper()
	for start := time.Now(); !try(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatalf("never saw that %s", what)
		}
	}
}

// Skip skips a test that this machine cannot run, or fails it where none may be skipped.
func Skip(t testing.TB, why string) {
	t.Helper()
	if os.Getenv("FABRICBIOS_NO_SKIP") != "" {
		t.Fatalf("cannot run, and FABRICBIOS_NO_SKIP is set: %s", why)
	}
	t.Skip(why)
}

// Log returns a logger that writes to the test's output.
func Log(t testing.TB) *slog.Logger { return slog.New(slog.NewTextHandler(t.Output(), nil)) }
