//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/kube"
)

// keepsData has a pod fill the claims and lose them, and another read them.
func (s scene) keepsData(t *testing.T, whileInUse func(), claims ...claim) {
	t.Helper()
	first := s.run(t, "first", writer(claims...)).working(t)
	sums := first.fill(t, claims...)
	whileInUse()
	revoke(t, first.leases(t)...)
	first.cutOff(t)
	check.Equal(t, s.run(t, "second", idler(claims...)).running(t).sums(t, claims...), sums)
}

func TestTransports(t *testing.T) {
	slow(t)
	s := newScene(t)
	startTLSDaemon(t, "n1")
	startTLSDaemon(t, "n2")
	overRDMA := s.claim(t, "rdma", s.class(t, "rdma", parameters{"pool": "thin", "transport": "rdma", "onLoss": "keep"}), "32Mi")
	overTLS := s.claim(t, "tls", s.class(t, "tls", parameters{"pool": "n2/default", "tls": "true", "onLoss": "keep"}), "32Mi")
	s.keepsData(t, func() {
		check.Equal(t, on(t, "n1", `for c in /sys/class/nvme/*; do echo $(cat $c/transport) $(grep -o 'trsvcid=[0-9]*' $c/address) $(cat $c/tls_key 2>/dev/null | wc -w); done | sort`),
			"rdma trsvcid=4422 0\ntcp trsvcid=4421 1")
	}, overRDMA, overTLS)
}

// startOutsider runs a provider that Kubernetes knows nothing of, on n2's machine, as the manual says.
func startOutsider(t *testing.T) {
	t.Helper()
	for i, node := range []string{"n1", "n2"} {
		address := []string{"fd77::11/64", "fd77::12/64"}[i] + " dev eth0"
		on(t, node, "ip address add "+address+" nodad")
		t.Cleanup(func() { on(t, node, "ip address del "+address) })
	}
	run := filepath.Join(os.Getenv("FABRICBIOS_LAB_DIR"), "run")
	binary, err := os.ReadFile(filepath.Join(run, "stage/product/usr/local/bin/fabricbiosd"))
	check.OK(t, err)
	check.OK(t, os.WriteFile(filepath.Join(run, "share/fabricbiosd"), binary, 0o700))
	for file, content := range map[string]string{
		"token":       must(t, "", "fabricctl", "provider", "invite", "shelf"),
		"ca.crt":      kubectl(t, "-n", "fabricbios", "get", "configmap", "fabricbios-ca", "-o", `jsonpath={.data.ca\.crt}`),
		"config.yaml": "{zone: attic, poolReserve: 64Mi, nvme: {address: 'fd77::12', port: 4430}}",
	} {
		must(t, content, "ssh", "n2", "mkdir -p /tmp/shelf; cat >/tmp/shelf/"+file)
	}
	pid := on(t, "n2", `cd /tmp/shelf; cp /share/fabricbiosd shelf; nohup ./shelf --node-name shelf --listen 10.77.0.12:7421 --state-dir state \
		--controller 10.77.0.12:7412 --ca-file ca.crt --token-file token --config config.yaml >/var/log/shelf.log 2>&1 </dev/null & echo $!`)
	t.Cleanup(func() {
		defer restart(t, "n2", "fabricbios-controller") // Or it would list the provider for a day.
		kubectl(t, "-n", "fabricbios", "delete", "configmap", "provider-shelf", "--ignore-not-found")
		on(t, "n2", "kill "+pid+"; rm -rf /tmp/shelf /sys/kernel/config/nvmet/ports/4430/subsystems/*; rmdir /sys/kernel/config/nvmet/ports/4430")
	})
	eventually(t, "the outsider has joined", func() error {
		_, err := fabricctl("--provider", "shelf", "resource", "list")
		return err
	})
}

func TestOutsideProvider(t *testing.T) {
	slow(t)
	startOutsider(t)
	s := newScene(t)
	c := s.claim(t, "data", s.class(t, "attic", parameters{"onLoss": "keep"}, func(c *storagev1.StorageClass) {
		c.AllowedTopologies = []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: kube.ZoneLabel, Values: []string{"attic"}}}}}
	}), "32Mi")
	check.Equal(t, c.handle(t), "shelf/default/"+c.volumeName(t))
	s.keepsData(t, func() {
		check.Equal(t, on(t, "n1", "cut -d, -f1,2 /sys/class/nvme/*/address"), "traddr=fd77::12,trsvcid=4430")
	}, c)
}
