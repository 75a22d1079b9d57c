package csi

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"fabricbios.io/fabricbios/pkg/controller"
	"fabricbios.io/fabricbios/pkg/wire"
)

const defaultPool = "default"

var classKeys = []string{"pool", "transport", "leaseTTL", "onLoss", "failover", "tls"}

// A class is the parameters of a StorageClass.
type class struct {
	site     controller.Site
	terms    wire.Terms
	nvme     wire.NVMeParams
	failover bool
}

func fromSidecar(key string) bool { return strings.HasPrefix(key, "csi.storage.k8s.io/") }

func classKey(given string) (string, bool) {
	i := slices.IndexFunc(classKeys, func(key string) bool { return strings.EqualFold(key, strings.TrimSpace(given)) })
	return classKeys[max(i, 0)], i >= 0
}

func parseClass(parameters map[string]string) (class, error) {
	values := map[string]string{}
	for _, given := range slices.Sorted(maps.Keys(parameters)) {
		if fromSidecar(given) {
			continue
		}
		key, ok := classKey(given)
		if !ok {
			return class{}, wire.Errorf(wire.Invalid, "unknown parameter %q; the parameters are %s", given, strings.Join(classKeys, ", "))
		}
		if _, twice := values[key]; twice {
			return class{}, wire.Errorf(wire.Invalid, "%s is set twice", key)
		}
		values[key] = strings.ToLower(strings.TrimSpace(parameters[given]))
	}
	site, siteErr := parseSite(values["pool"])
	terms, termsErr := wire.ParseTerms(values["leaseTTL"], values["onLoss"])
	nvme, nvmeErr := parseTransport(values["transport"], values["tls"])
	failover, failoverErr := parseSwitch("failover", values["failover"])
	return class{site, terms, nvme, failover}, cmp.Or(siteErr, termsErr, nvmeErr, failoverErr)
}

// parseContext reads the attributes of a PersistentVolume, to which others add their own.
func parseContext(attributes map[string]string) (class, error) {
	ours := maps.Clone(attributes)
	maps.DeleteFunc(ours, func(given, _ string) bool {
		key, ok := classKey(given)
		return !ok || key == "pool"
	})
	return parseClass(ours)
}

func parseSite(text string) (controller.Site, error) {
	site := controller.Site{Pool: cmp.Or(text, defaultPool)}
	if provider, pool, ok := strings.Cut(text, "/"); ok {
		site.Provider, site.Pool = provider, pool
	}
	if wire.ValidateLabel("pool", site.Pool) != nil {
		return site, wire.Errorf(wire.Invalid, "pool is %q; want POOL or PROVIDER/POOL, where POOL is letters, digits and hyphens", text)
	}
	return site, nil
}

func parseTransport(transport, tls string) (p wire.NVMeParams, err error) {
	p.TLS, err = parseSwitch("tls", tls)
	switch {
	case transport == "" || transport == "tcp":
	case transport != "rdma":
		err = wire.Errorf(wire.Invalid, `transport is %q; want "tcp" or "rdma"`, transport)
	case p.TLS:
		err = wire.Errorf(wire.Invalid, `tls is "true" and transport is "rdma"; only "tcp" has TLS`)
	default:
		p.Transport = wire.NVMeRDMA
	}
	return p, err
}

func parseSwitch(key, value string) (bool, error) {
	if value != "" && value != "true" && value != "false" {
		return false, wire.Errorf(wire.Invalid, `%s is %q; want "true" or "false"`, key, value)
	}
	return value == "true", nil
}

// context returns the attributes of the PersistentVolume. The controller takes the
// terms of each lease from them, and a node the way to connect.
func (c class) context() map[string]string {
	attributes := map[string]string{"leaseTTL": c.terms.TTL.String(), "onLoss": c.terms.OnLoss.String()}
	if c.nvme.Transport != wire.NVMeTCP {
		attributes["transport"] = c.nvme.Transport.String()
	}
	if c.nvme.TLS {
		attributes["tls"] = "true"
	}
	if c.failover {
		attributes["failover"] = "true"
	}
	return attributes
}
