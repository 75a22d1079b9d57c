package dev

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
)

func TestBenchTimesEachOperationAndDisturbsNoLease(t *testing.T) {
	n := newNode(t)
	p := n.newPod("pod")
	check.OK(t, n.add(p, ""))
	var operations []string
	for _, row := range query[[]struct {
		Operation  string
		Samples    int
		P50Seconds float64
	}](n, "bench", "--samples", "3") {
		operations = append(operations, row.Operation)
		check.Equal(t, []any{row.Samples, row.P50Seconds > 0}, []any{3, true})
	}
	check.Equal(t, operations, []string{"grant", "renew", "revoke", "expiry-lag"})
	check.Eventually(t, "only the pod's lease is left", func() bool { return len(n.leases()) == 1 })
	check.OK(t, p.ping())
	_, err := n.fabricctl("bench", "--samples", "0")
	check.Says(t, err, "want 1 to 1000")
}
