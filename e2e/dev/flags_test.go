package dev

import (
	"strings"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
)

func TestABadCommandLineNamesTheFlagAndWhatIsAllowed(t *testing.T) {
	n := newNode(t)
	for line, want := range map[string][]string{
		"fabricbiosd --state-dir D":                                     {"--controller", "--dev"},
		"fabricbiosd --state-dir D --controller nowhere":                {"--controller", "HOST:PORT"},
		"fabricbiosd --state-dir D --controller 127.0.0.1:1":            {"--node-ip"},
		"fabricbiosd --state-dir D --dev --listen 7411":                 {"--listen", "HOST:PORT"},
		"fabricbiosd --state-dir D --dev --node-ip 0.0.0.0":             {"--node-ip", "IP address"},
		"fabricbiosd --state-dir D --dev --node-name a/b":               {"--node-name", "lower-case"},
		"fabricbiosd --state-dir D --dev --log-level loud":              {"--log-level", "debug, info, warn or error"},
		"fabricbiosd --state-dir D --dev --config D/missing":            {"missing", "no such file"},
		"fabricbiosd --state-dir D --dev --listen 127.0.0.1:0":          {"in use by another process"},
		"fabricbiosd --state-dir D --dev --metrics-listen 7413":         {"--metrics-listen", "HOST:PORT"},
		"fabricbiosd --state-dir D --dev --health-listen 7415":          {"--health-listen", "HOST:PORT"},
		"fabricctl --state-dir D --context prod lease list":             {"--context", "--state-dir"},
		"fabricctl --credentials D/ca.crt lease list":                   {"--server"},
		"fabricctl --credentials D/missing --server 127.0.0.1:1 doctor": {"--credentials", "no such file"},
		"fabricctl --state-dir D provider discover --solicit 7410":      {"--solicit", "IP:PORT"},
		"fabricctl --state-dir D node deny a/b":                         {"lower-case"},
		"fabricbiosd --lisen x":                                         {"--lisen", "--listen"},
		"fabricbios-agent --state-dir D --dev":                          {"in use by another process"},
		"fabricbios-agent --controller 127.0.0.1:1 --kubelet-dir x":     {"--kubelet-dir", "absolute"},
		"fabricbios-controller --namespace Bad":                         {"--namespace", "lower-case"},
		"fabricctl --state-dir D/missing lease list":                    {"--state-dir", "fabricbiosd --dev"},
		"fabricctl --state-dir D lease list -o yaml":                    {"--output", "table or json"},
		"fabricctl --state-dir D lease list --provider x":               {"--provider", "the providers are"},
		"fabricctl --state-dir D lease lst":                             {`"lst"`, "list"},
		"fabricctl --state-dir D lease revoke":                          {"revoke ID"},
		"fabricctl --state-dir D lease revoke pod":                      {`"pod"`, "hexadecimal"},
		"fabricctl --state-dir D lease revoke abcd --pod a/b":           {"revoke ID", "--pod"},
		"fabricctl --state-dir D lease list --pod a/b/c":                {"--pod", "NAMESPACE/NAME"},
		"fabricctl --state-dir D audit --lease x":                       {`"x"`, "hexadecimal"},
		"fabricctl --state-dir D lease show abcd":                       {"no lease abcd"},
		"fabricctl --state-dir D resource remediate macvlan/nothing":    {"no resource", "resource list"},
	} {
		args := strings.Fields(strings.ReplaceAll(line, " D", " "+n.dir))
		_, err := run(t, args[0], args[1:]...)
		check.Says(t, err, want...)
	}
}
