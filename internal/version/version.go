// Package version names this build.
package version

// version is set by the linker.
var version = "dev"

// String returns the version of this build.
func String() string { return version }
