//go:build e2e

package e2e

import (
	"errors"
	"os"
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

const chart = "../deployments/helm/fabricbios"

func helm(args ...string) (string, error) {
	return lab("", append([]string{"run", "helm", "--namespace", "fabricbios"}, args...)...)
}

// upgrade changes some of the lab's values until the test ends.
func upgrade(t *testing.T, settings ...string) {
	t.Helper()
	t.Cleanup(func() { must(t, "", "install") })
	must(t, "", "install", "--wait=legacy", "--set", strings.Join(settings, ","))
}

func TestChart(t *testing.T) {
	committed, err := os.ReadFile("../deployments/fabricbios.yaml")
	check.OK(t, err)
	if must(t, "", "run", "../scripts/manifest.sh") != strings.TrimSpace(string(committed)) {
		t.Error("deployments/fabricbios.yaml is not what the chart renders; run make manifest")
	}

	for setting, want := range map[string]string{"imag=x": "imag", "provider.port=70000": "provider/port", "integrations.csi=off": "integrations/csi", "stateDir=var": "stateDir"} {
		_, err := helm("template", chart, "--set", setting)
		check.Says(t, err, want)
	}

	rendered, err := helm("template", chart, "--set", "integrations.csi=false,integrations.device=false")
	check.OK(t, err)
	for text, want := range map[string]bool{"--integrations=cni\n": true, "CSIDriver": false, "csi-provisioner": false, "OnDelete": false} {
		if strings.Contains(rendered, text) != want {
			t.Errorf("with CNI alone, that the chart has %q is %v", text, !want)
		}
	}
}

func TestUpgrade(t *testing.T) {
	slow(t)
	pods := newScene(t).start(t, wire.OnLossKeep, volume, vf, rdma)
	leases := leasesOf(t, pods...)
	processes := func() []string {
		return strings.Fields(on(t, "n2", "pidof -s fabricbiosd; pidof -s fabricbios-agent; pidof -s fabricbios-controller"))
	}
	before := processes()
	upgrade(t, "provider.updateStrategy=", "podAnnotations.release=next")
	after := processes()
	check.Equal(t, []bool{after[0] == before[0], after[1] == before[1], after[2] == before[2]}, []bool{true, false, false})
	undisturbed(t, pods, leases)
}

func TestUninstall(t *testing.T) {
	slow(t)
	s := newScene(t)
	pods := s.start(t, wire.OnLossDelete, volume, vf, rdma)
	leases, written := leasesOf(t, pods...), pods[0].records(t)

	_, err := helm("uninstall", "fabricbios", "--wait")
	t.Cleanup(func() { must(t, "", "install") })
	check.OK(t, err)
	eventually(t, "the daemons are gone", func() error {
		_, err := lab("", "ssh", "n1", "! pidof fabricbiosd fabricbios-agent")
		return err
	})
	awaitDetached(t)
	check.Equal(t, on(t, "n2", "ls /sys/kernel/config/nvmet/subsystems | grep -v :anchor || true"), "")
	on(t, "n1", "! pidof fabricbios-rdma-example")

	must(t, "", "install")
	for i, story := range storiesOf(t, leases...) {
		story.want(t, audit.Bind, audit.Revoke, audit.Teardown)
		check.Equal(t, story.only(audit.Revoke)[0].Actor, "operator/uninstall")
		pods[i] = s.replacement(t, pods[i]).working(t)
	}
	pods[0].hasRecords(t, written)
}

// The lab can pull no image, so those alone are not the defaults.
func TestInstallWithNoValues(t *testing.T) {
	slow(t)
	_, err := helm("uninstall", "fabricbios", "--wait")
	t.Cleanup(func() {
		_, err := helm("uninstall", "fabricbios", "--wait", "--no-hooks")
		must(t, "", "install")
		check.OK(t, err)
	})
	check.OK(t, err)
	kubectl(t, "taint", "node", "n2", "lab-") // For the second replica.
	defer kubectl(t, "taint", "node", "n2", "lab=provider:NoSchedule")
	kubectl(t, "apply", "--dry-run=server", "-f", "../deployments/fabricbios.yaml")
	_, err = helm("install", "fabricbios", chart, "--wait", "--set", "provisionerImage=localhost/csi-sidecars:lab,resizerImage=,snapshotterImage=")
	check.OK(t, err)

	s := scene{"default"}
	defer kubectl(t, "wait", "--for=delete", "pv", "--all", "--timeout=3m")
	defer kubectl(t, "delete", "-f", "../deployments/examples/volume.yaml", "--cascade=foreground")
	p := s.start(t, wire.OnLossDelete, volume)[0]
	check.Says(t, errors.New(must(t, "", "run", "kubectl", "fabricbios", "lease", "list")), p.Name, "volume/default/")
	kubectl(t, "patch", kubectl(t, "get", "fabricleases", "-o", "name"), "--type", "merge", "-p", `{"spec": {"revoke": true}}`)
	s.replacement(t, p).working(t)
}
