package nvmeof

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
)

// lvm runs LVM's commands on one volume group.
type lvm struct {
	command []string
	group   string
}

func (l lvm) path(logical string) string { return l.group + "/" + logical }

// run has no deadline, because a command that is killed can leave a device suspended.
func (l lvm) run(args ...string) ([]byte, error) {
	cmd := exec.Command(l.command[0], slices.Concat(l.command[1:], args)...)
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	output, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return nil, fmt.Errorf("%s: %w: %s", args[0], err, bytes.TrimSpace(exit.Stderr))
	}
	return output, err
}

// A logicalVolume is a row of lvs(8).
type logicalVolume struct {
	Name       string `json:"lv_name"`
	Pool       string `json:"pool_lv"`
	Size       uint64 `json:"lv_size,string"`
	Made       int64  `json:"lv_time,string"`
	Tags       string `json:"lv_tags"`
	Attributes string `json:"lv_attr"`
	Metadata   string `json:"metadata_percent"`
}

func (lv logicalVolume) tagged(tag string) bool {
	return slices.Contains(strings.Split(lv.Tags, ","), tag)
}
func (lv logicalVolume) isThinPool() bool { return strings.HasPrefix(lv.Attributes, "t") }
func (lv logicalVolume) zeroes() bool     { return strings.IndexByte(lv.Attributes, 'z') == 7 }

// metadataPercent is zero for a pool that is not active.
func (lv logicalVolume) metadataPercent() float64 {
	percent, _ := strconv.ParseFloat(lv.Metadata, 64)
	return percent
}

func (l lvm) list() (map[string]logicalVolume, error) {
	output, err := l.run("lvs", "--reportformat", "json", "--units", "b", "--nosuffix", "--config", `report/time_format="%s"`,
		"--options", "lv_name,pool_lv,lv_size,lv_time,lv_tags,lv_attr,metadata_percent", l.group)
	if err != nil {
		return nil, err
	}
	var reply struct {
		Report []struct{ LV []logicalVolume }
	}
	if err := json.Unmarshal(output, &reply); err != nil {
		return nil, fmt.Errorf("read the report of lvs: %w", err)
	}
	all := map[string]logicalVolume{}
	for _, report := range reply.Report {
		for _, lv := range report.LV {
			all[lv.Name] = lv
		}
	}
	return all, nil
}
