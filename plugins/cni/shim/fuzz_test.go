package shim

import (
	"testing"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
)

// What is accepted has finite terms, and reaches the agent as it was read.
func FuzzConfig(f *testing.F) {
	f.Add(`{"deviceID": "af:06.0", "vlan": 7, "vlanQoS": 3, "vlanProto": "802.1ad", "spoofchk": "ON", "mac": "02:00:00:00:00:01", "leaseTTL": "9s"}`, "K8S_POD_UID=u;MAC=02:00:00:00:00:02")
	f.Add(`{"master": "eth0", "mode": "vepa", "mtu": 1400, "runtimeConfig": {"bandwidth": {"egressRate": 1000000, "egressBurst": 80000}}}`, "")
	f.Fuzz(func(t *testing.T, config, args string) {
		l, err := parse(config, args)
		if err != nil || l == nil {
			return
		}
		check.OK(t, l.Resource.Terms.Validate())
		if text, err := l.MarshalText(); err == nil {
			var received agentapi.NetworkLease
			check.OK(t, received.UnmarshalText(text))
			check.Equal(t, []any{received.Link, received.Resource.Terms}, []any{l.Link, l.Resource.Terms})
		}
	})
}
