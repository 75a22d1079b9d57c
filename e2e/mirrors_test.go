//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
	"fabricbios.io/fabricbios/pkg/wire"
)

func awaitKubectl(t *testing.T, want string, args ...string) {
	t.Helper()
	eventually(t, "kubectl shows "+want, func() error {
		out, err := lab("", append([]string{"kubectl", "get"}, args...)...)
		if !strings.Contains(strings.Join(strings.Fields(out), " "), want) {
			return fmt.Errorf("it shows %q (%v)", out, err) //nolint:errorlint // It may be nil.
		}
		return nil
	})
}

func TestMirrors(t *testing.T) {
	s := newScene(t)
	p := s.start(t, wire.OnLossKeep, volume)[0]
	leases := leasesOf(t, p)
	mirror := "fabriclease/" + leases[0].ID.String()
	row := fmt.Sprint("n2 ", leases[0].Resource, " ", p.Pod, " ACTIVE")
	patch := []string{"kubectl", "--as", "oncall", "patch", mirror, "--type", "merge", "-p", `{"spec": {"revoke": true, "note": "why"}}`}

	step(t, "a deleted mirror returns, and a renewal does not write it", func(t *testing.T) {
		awaitKubectl(t, "n2 true 10.77.0.12:7411 0", "fabricnodes")
		awaitKubectl(t, row, "fabricleases")
		kubectl(t, "delete", mirror, "--wait=false")
		awaitKubectl(t, row, "fabricleases")
		version := kubectl(t, "get", mirror, "-o", "jsonpath={.metadata.resourceVersion}")
		undisturbed(t, []pod{p}, leases)
		check.Equal(t, kubectl(t, "get", mirror, "-o", "jsonpath={.metadata.resourceVersion}"), version)
		contains(t, on(t, "n1", "busybox wget -qO- http://10.77.0.12:7413/metrics http://10.77.0.11:7414/metrics"),
			`fabricbios_leases{kind="volume",state="active"} 1`, "fabricbios_held_leases_at_risk 0")
	})

	step(t, "only RBAC decides who may revoke", func(t *testing.T) {
		kubectl(t, "create", "clusterrolebinding", "viewer", "--clusterrole", "fabricbios-viewer", "--user", "oncall")
		defer kubectl(t, "delete", "clusterrolebinding", "viewer")
		awaitKubectl(t, row, "--as", "oncall", "fabricleases")
		_, err := lab("", patch...)
		check.Says(t, err, "Forbidden")
	})

	step(t, "a revocation reaches a provider that was away, and the pod was warned", func(t *testing.T) {
		kubectl(t, "create", "clusterrolebinding", "revoker", "--clusterrole", "fabricbios-revoker", "--user", "oncall")
		defer kubectl(t, "delete", "clusterrolebinding", "revoker")
		provider := on(t, "n2", "pid=$(pidof -s fabricbiosd); kill -STOP $pid; echo $pid")
		defer on(t, "n2", "kill -CONT "+provider)
		eventually(t, "the patch is allowed", func() error { _, err := lab("", patch...); return err })
		p.awaitEvent(t, "LeaseAtRisk", leases[0].ID.String())
		awaitKubectl(t, "false", "fabricnode/n2")
		awaitKubectl(t, row+" true", "fabricleases")
	})

	step(t, "the mirror goes once the teardown is verified", func(t *testing.T) {
		kubectl(t, "wait", "--for=delete", mirror, "--timeout=3m")
		p.cutOff(t)
		revocation := storiesOf(t, leases...)[0].only(audit.Revoke)[0]
		check.Equal(t, []string{revocation.Actor, revocation.Detail}, []string{"controller/fabricbios", "spec.revoke: why"})
		awaitKubectl(t, "true", "fabricnode/n2")
	})
}
