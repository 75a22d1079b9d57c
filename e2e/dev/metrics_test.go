package dev

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"fabricbios.io/fabricbios/internal/check"
)

// metricsAddress is on the loopback of the tests' own namespace.
func (n *node) metricsAddress(daemon int) string {
	return fmt.Sprintf("127.0.%d.%d:7413", n.id, daemon)
}

func (n *node) scrape() (all string) {
	for daemon := range 2 {
		response, err := http.Get("http://" + n.metricsAddress(daemon+1) + "/metrics")
		if err != nil { // It is down, or not up yet.
			continue
		}
		body, err := io.ReadAll(response.Body)
		check.OK(n.t, errors.Join(err, response.Body.Close()))
		all += string(body)
	}
	return all
}

func (n *node) awaitSamples(samples ...string) {
	n.t.Helper()
	for _, sample := range samples {
		check.Eventually(n.t, "the metrics have "+sample, func() bool { return strings.Contains(n.scrape(), "\n"+sample+"\n") })
	}
}

func TestTheMetricsTellALeasesStoryAndHaveAllThatTheRulesUse(t *testing.T) {
	n := newNode(t)
	revoked, expired := n.newPod("revoked"), n.newPod("expired")
	check.OK(t, n.add(revoked, ""))
	n.awaitSamples(`fabricbios_leases{kind="macvlan",state="active"} 1`, `fabricbios_bind_seconds_count{kind="macvlan"} 1`)
	check.OK(t, errors.Join(n.revoke(n.leases()[0]), n.del(revoked, "")))
	check.Says(t, n.add(revoked, ""), "barred")
	check.OK(t, errors.Join(n.add(expired, `"leaseTTL": "3s",`), n.agent.Process.Signal(unix.SIGSTOP)))
	check.Eventually(t, "the lease has expired", func() bool { return len(n.leases()) == 0 })
	check.OK(t, n.agent.Process.Signal(unix.SIGCONT))
	n.awaitSamples(`fabricbios_leases{kind="macvlan",state="active"} 0`, `fabricbios_stale_requests_total{operation="alloc"} 1`,
		`fabricbios_teardown_seconds_count{kind="macvlan",reason="revoked"} 1`, `fabricbios_expiry_lag_seconds_count{kind="macvlan"} 1`,
		`fabricbios_lease_events_total{event="expire"} 1`, `fabricbios_fences{access="unknown"} 0`, "fabricbios_held_lease_min_seconds_left +Inf")

	exported := n.scrape()
	for _, path := range []string{"deployments/monitoring/alerts.yaml", "deployments/monitoring/dashboard.json", "docs/monitoring.md"} {
		text, err := os.ReadFile("../../" + path)
		check.OK(t, err)
		series := regexp.MustCompile(`fabricbios_\w+(\{[^}]*\})?`).FindAllString(string(text), -1)
		check.Equal(t, len(series) > 5, true)
		for _, name := range series {
			if !regexp.MustCompile(`\n` + regexp.QuoteMeta(name) + `(_count)?[ {]`).MatchString(exported) {
				t.Errorf("%s has %s, which is not exported", path, name)
			}
		}
	}

	check.OK(t, n.add(n.newPod("endangered"), `"leaseTTL": "20s",`))
	kill(n.provider)
	n.awaitSamples("fabricbios_held_leases_at_risk 1")
}
