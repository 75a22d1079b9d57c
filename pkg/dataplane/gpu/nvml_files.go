package gpu

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"fabricbios.io/fabricbios/pkg/wire"
)

const (
	nvmlLibrary = "libnvidia-ml.so."
	cudaLibrary = "libcuda.so.1"
	smiProgram  = "/usr/bin/nvidia-smi"
)

// searchDirs are where the loaders of Debian's and of Red Hat's family look without
// being told. A library that is in both needs no ldconfig and no variable.
var searchDirs = []string{
	map[string]string{"amd64": "/usr/lib/x86_64-linux-gnu", "arm64": "/usr/lib/aarch64-linux-gnu"}[runtime.GOARCH],
	"/usr/lib64",
}

// driverFiles returns the path at which we find NVML, and what a container needs of the
// driver. Its libraries are the files whose names end in the same version as NVML's.
func (in installation) driverFiles() (library string, files []wire.DriverFile, _ error) {
	dirs := append([]string{searchDirs[0] + "/nvidia/current"}, append(slices.Clone(searchDirs), "/usr/lib")...)
	found := in.regularFiles(dirs, nvmlLibrary+"*.*")
	if len(found) == 0 {
		return "", nil, fmt.Errorf("NVIDIA: %w: %s has no %s* in %s", errNoDriver, in.dir, nvmlLibrary, strings.Join(dirs, ", "))
	}
	version := strings.TrimPrefix(filepath.Base(found[0]), nvmlLibrary)
	for _, path := range in.regularFiles(dirs, "lib*.so."+version) {
		names := sonames(in.path(path))
		if slices.Contains(names, cudaLibrary) {
			names = append(names, "libcuda.so") // For programs that link against it as they run.
		}
		for _, name := range names {
			for _, dir := range searchDirs {
				files = append(files, wire.DriverFile{Path: filepath.Join(dir, name), HostPath: filepath.Join(in.dir, path)})
			}
		}
	}
	if _, err := os.Lstat(in.path(smiProgram)); err == nil {
		files = append(files, wire.DriverFile{Path: smiProgram, HostPath: filepath.Join(in.dir, smiProgram)})
	}
	return in.path(found[0]), files, nil
}

// regularFiles returns the first match of each name. Links are left out, as an
// absolute one would lead into our own root.
func (in installation) regularFiles(dirs []string, pattern string) (paths []string) {
	seen := map[string]bool{}
	for _, dir := range dirs {
		entries, _ := os.ReadDir(in.path(dir)) // Most of them do not exist.
		for _, entry := range entries {
			if matched, _ := filepath.Match(pattern, entry.Name()); matched && entry.Type().IsRegular() && !seen[entry.Name()] {
				paths, seen[entry.Name()] = append(paths, filepath.Join(dir, entry.Name())), true
			}
		}
	}
	return paths
}

// sonames returns the name by which programs ask for a 64-bit library, and nothing for any other file.
func sonames(path string) []string {
	f, err := elf.Open(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	names, err := f.DynString(elf.DT_SONAME)
	if err != nil || f.Class != elf.ELFCLASS64 {
		return nil
	}
	return names
}
