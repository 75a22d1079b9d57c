package cni

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
)

func TestInstallReplacesAPluginThatIsRunning(t *testing.T) {
	shell, err := exec.LookPath("sh")
	check.OK(t, err)
	dir := t.TempDir()
	check.OK(t, Install(shell, dir))
	running := exec.CommandContext(t.Context(), filepath.Join(dir, "fabricbios"), "-c", "read line; exit 0")
	running.Args[0] = "sh"
	stdin, err := running.StdinPipe()
	check.OK(t, err)
	check.OK(t, running.Start())

	check.OK(t, Install(filepath.Join(check.Tree(t, map[string]string{"new": "newer"}), "new"), dir))
	installed, err := os.ReadFile(running.Path)
	check.OK(t, err)
	check.Equal(t, string(installed), "newer")
	check.OK(t, stdin.Close())
	check.OK(t, running.Wait())
}
