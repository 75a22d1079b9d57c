package device

import (
	"encoding/json"
	"os"
	"path/filepath"

	cdi "tags.cncf.io/container-device-interface/specs-go"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/pkg/wire"
)

// cdiVersion is the oldest with all that we use, so that older runtimes accept it.
const cdiKind, cdiVersion = "fabricbios.io/lease", "0.5.0"

// cdiName returns the CDI device that goes with a lease directory. A pod can ask for
// any CDI device by annotation, but cannot guess this name.
func cdiName(dir string) string { return cdiKind + "=" + filepath.Base(dir) }

// A cdiDir is where the container runtime reads the definitions of CDI devices.
type cdiDir string

func (d cdiDir) path(dir string) string {
	return filepath.Join(string(d), "fabricbios-"+filepath.Base(dir)+".json")
}

// define gives the device numbers, rather than have the runtime look them up: by then
// the path may be that of another pod's device, and the pod is denied only its own.
func (d cdiDir) define(dir string, binding wire.DeviceBinding) error {
	var edits cdi.ContainerEdits
	for _, node := range binding.Nodes {
		edits.DeviceNodes = append(edits.DeviceNodes, &cdi.DeviceNode{
			Path: node.Path, HostPath: node.HostPath, Type: "c", Major: int64(node.Major), Minor: int64(node.Minor),
			FileMode: new(os.FileMode(0o666)), Permissions: "rw",
		})
	}
	for _, file := range binding.Files {
		edits.Mounts = append(edits.Mounts, &cdi.Mount{HostPath: file.HostPath, ContainerPath: file.Path, Options: []string{"bind", "ro", "nosuid", "nodev"}})
	}
	data, err := json.Marshal(cdi.Spec{Version: cdiVersion, Kind: cdiKind, Devices: []cdi.Device{{Name: filepath.Base(dir), ContainerEdits: edits}}})
	if err == nil {
		err = os.MkdirAll(string(d), 0o755)
	}
	if err != nil {
		return err
	}
	return atomicfile.Write(d.path(dir), data, 0o600)
}
