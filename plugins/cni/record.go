package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/containernetworking/cni/pkg/invoke"

	"fabricbios.io/fabricbios/internal/atomicfile"
	"fabricbios.io/fabricbios/internal/handover"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/host"
)

// A record is all that it takes to undo an ADD without the runtime. It outlives
// the lease, and a reboot, as an IPAM plugin's own state does.
type record struct {
	Attachment agentapi.Attachment `json:"attachment"`
	Netns      host.NetnsRef       `json:"netns"`
	PodUID     string              `json:"podUID"`
	// VFIO is the address of a function whose lease is the device plugin's.
	VFIO string         `json:"vfio,omitempty"`
	IPAM *agentapi.IPAM `json:"ipam,omitempty"`
}

// records is a directory of them.
type records string

func (d records) path(a agentapi.Attachment) string {
	return filepath.Join(string(d), handover.Name(a)+".json")
}

func (d records) put(r record) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return atomicfile.Write(d.path(r.Attachment), data, 0o600)
}

// get returns nil if there is none.
func (d records) get(a agentapi.Attachment) (*record, error) { return readRecord(d.path(a)) }

func readRecord(path string) (*record, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	r := new(record)
	if err == nil {
		err = json.Unmarshal(data, r)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

func (d records) all() (all []record, _ error) {
	entries, err := os.ReadDir(string(d))
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".json" {
			continue
		}
		r, unread := readRecord(filepath.Join(string(d), entry.Name()))
		if err = errors.Join(err, unread); r != nil {
			all = append(all, *r)
		}
	}
	return all, err
}

func (d records) remove(a agentapi.Attachment) error { return os.RemoveAll(d.path(a)) }

// returnAddresses runs the IPAM plugin's DEL among the host's files, where its ADD ran.
func (r record) returnAddresses(ctx context.Context, hostRoot string) error {
	if r.IPAM == nil {
		return nil
	}
	args := invoke.Args{Command: "DEL", ContainerID: r.Attachment.ContainerID, IfName: r.Attachment.Interface, PluginArgsStr: r.IPAM.Args, Path: r.IPAM.Path}
	cmd := exec.CommandContext(ctx, r.IPAM.Plugin)
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.WaitDelay = "/", args.AsEnv(), bytes.NewReader(r.IPAM.Config), reclaimInterval
	if hostRoot != "/" {
		cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: hostRoot}
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s DEL: %w: %.500s", r.IPAM.Plugin, err, strings.TrimSpace(string(out)))
	}
	return nil
}
