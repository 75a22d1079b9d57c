package dev

import (
	"errors"
	"fmt"
	"path/filepath"
	"testing"

	"fabricbios.io/fabricbios/e2e/internal/churn"
	"fabricbios.io/fabricbios/internal/check"
)

// awaitClean waits until the node has no trace of any attachment.
func (n *node) awaitClean() {
	n.t.Helper()
	check.Eventually(n.t, "nothing is left", func() bool {
		records, _ := filepath.Glob(n.dir + "/attachments/*")
		notes, _ := filepath.Glob(n.dir + "/agent.sock.d/*json*")
		return len(records)+len(notes)+n.addressesInUse()+len(n.leases()) == 0
	})
}

func TestDelSucceedsWithoutTheAgentAndTheLeaseStillEnds(t *testing.T) {
	n := newNode(t)
	p := n.newPod("pod")
	check.OK(t, n.add(p, ""))
	kill(n.agent)
	check.OK(t, n.del(p, ""))
	check.Equal(t, []any{p.links(t), n.addressesInUse(), len(n.leases())}, []any{[]string(nil), 0, 1})

	n.startAgent()
	n.awaitClean()
	check.Equal(t, n.events(), "bind free teardown")
	check.OK(t, errors.Join(n.add(p, ""), p.ping()))
}

func TestALateDelSparesThePodThatHasItsPath(t *testing.T) {
	n := newNode(t)
	old := n.newPod("pod")
	check.OK(t, n.add(old, ""))
	old.vanish()
	heir := n.newPod("pod")
	heir.ContainerID = "heir"
	check.OK(t, n.add(heir, ""))

	check.OK(t, n.del(old, ""))
	kill(n.agent)
	check.OK(t, n.del(old, ""))
	check.OK(t, heir.ping())
	check.Equal(t, []int{len(n.leases()), n.addressesInUse()}, []int{1, 1})
}

func TestKilledPluginsLeaveNothing(t *testing.T) {
	n := newNode(t)
	var pods []pod
	cfg := churn.Config{Plugin: bin + "/fabricbios", Cycles: 200, Log: t.Logf, Network: fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "test", "type": "fabricbios",
		"master": "uplink", "max_tx_rate": 1, "agentSocket": %q, "ipam": {"type": "host-local", "dataDir": %q, "subnet": "10.97.0.0/24"}}`, n.dir+"/agent.sock", n.dir)}
	for i := range 16 {
		pods = append(pods, n.newPod(fmt.Sprint("pod", i)))
		cfg.Namespaces = append(cfg.Namespaces, pods[i].NetNS)
	}
	check.OK(t, churn.Run(t.Context(), cfg))
	n.awaitClean()
	for _, p := range pods {
		check.Equal(t, p.links(t), nil)
	}
}
