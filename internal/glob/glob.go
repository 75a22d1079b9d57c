// Package glob matches names against shell patterns, in any letter case.
package glob

import (
	"fmt"
	"path"
	"slices"
	"strings"
)

func fold(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

// Validate checks the patterns under a key of a configuration file.
func Validate(key string, patterns []string) error {
	for i, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil || fold(pattern) == "" {
			return fmt.Errorf(`%s[%d] is %q; want a name, or a pattern such as "abc*"`, key, i, pattern)
		}
	}
	return nil
}

// Any reports whether one of the patterns matches one of the names.
func Any(patterns []string, names ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		return slices.ContainsFunc(names, func(name string) bool {
			matched, _ := path.Match(fold(pattern), fold(name)) // A malformed one matches nothing.
			return matched
		})
	})
}
