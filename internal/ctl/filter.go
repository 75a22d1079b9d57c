package ctl

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"fabricbios.io/fabricbios/pkg/wire"
)

var podName = regexp.MustCompile(`^[A-Za-z0-9][-A-Za-z0-9_.]*$`)

// A filter chooses leases, or their records. An empty field chooses all.
type filter struct{ pod, node, resource string }

func (f *filter) addFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.pod, "pod", "", "only the leases of this pod, by `NAMESPACE/NAME` or UID")
	flags.StringVar(&f.node, "node", "", "only the leases that this `node` holds")
	flags.StringVar(&f.resource, "resource", "", "only the leases on this `resource`, or on all below it, as with gpu or volume/POOL")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error { return f.tidy(cmd) }
}

// tidy refuses a flag that is given but empty, as by an unset variable: it would choose everything.
func (f *filter) tidy(cmd *cobra.Command) error {
	for name, value := range map[string]*string{"pod": &f.pod, "node": &f.node, "resource": &f.resource} {
		if *value = strings.TrimSpace(*value); *value == "" && cmd.Flags().Changed(name) {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	for _, part := range strings.SplitN(f.pod, "/", 2) {
		if f.pod != "" && !podName.MatchString(part) {
			return fmt.Errorf("--pod is %q; want NAMESPACE/NAME, or a UID", f.pod)
		}
	}
	return nil
}

func (f *filter) chooses(holder string, resource wire.ResourceID, pods []wire.Pod) bool {
	isPod := func(p wire.Pod) bool { return strings.EqualFold(f.pod, p.UID) || strings.EqualFold(f.pod, p.String()) }
	return (f.node == "" || strings.EqualFold(f.node, holder)) && (f.pod == "" || slices.ContainsFunc(pods, isPod)) &&
		(f.resource == "" || wire.ResourceID(strings.TrimSuffix(f.resource, "/")).Covers(resource))
}

func (f *filter) among(leases []leaseView) []leaseView {
	return slices.DeleteFunc(leases, func(l leaseView) bool { return !f.chooses(l.Holder, l.Resource, l.Pods) })
}
