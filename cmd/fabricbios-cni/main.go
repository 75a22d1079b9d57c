// fabricbios-cni is the CNI plugin, which runtimes know as "fabricbios".
package main

import (
	"runtime"

	"fabricbios.io/fabricbios/internal/version"
	"fabricbios.io/fabricbios/plugins/cni/shim"
)

// The main thread must stay in the host's network namespace, whichever others enter a pod's.
func init() { runtime.LockOSThread() }

func main() { shim.Main("fabricBIOS CNI plugin " + version.String()) }
