package cgroup_test

import (
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/internal/cgroup"
	"fabricbios.io/fabricbios/internal/check"
)

func TestFindPodWithEitherDriver(t *testing.T) {
	const systemd = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podb_2.slice"
	root := check.Tree(t, map[string]string{
		"kubepods/besteffort/poda-1/cgroup.kill": "", systemd + "/cgroup.kill": "",
		"kubepods/besteffort/poda-1/container/podc-3/cgroup.kill": "", "user.slice/podc-3/cgroup.kill": "",
	})
	for uid, want := range map[string]string{"a-1": "kubepods/besteffort/poda-1", "b-2": systemd} {
		got, err := cgroup.FindPod(root, uid)
		check.OK(t, err)
		check.Equal(t, got, filepath.Join(root, want))
	}
	_, err := cgroup.FindPod(root, "c-3") // Only its impostors exist.
	check.Says(t, err, "has no cgroup")
}
