//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"fabricbios.io/fabricbios/pkg/wire"
)

// The examples, by the name of their file.
const (
	volume = "volume"
	vf     = "vf"
	rdma   = "rdma"
)

// A scene is one test's namespace. When the test ends its pods are deleted, and
// then no lease may be left, nor anything in either kernel.
type scene struct{ namespace string }

func newScene(t *testing.T) scene {
	t.Helper()
	s, before := scene{strings.ToLower(t.Name())}, kernelState(t)
	kubectl(t, "create", "namespace", s.namespace)
	t.Cleanup(func() {
		if t.Failed() {
			s.dump(t)
		}
		kubectl(t, "-n", s.namespace, "delete", "deployments,statefulsets", "--all", "--cascade=foreground") // Or they would replace the pods.
		kubectl(t, "-n", s.namespace, "delete", "pods,pvc,volumesnapshots", "--all")
		kubectl(t, "delete", "namespace", s.namespace, "--wait=false")
		awaitNoLeases(t)
		eventually(t, "the kernels are as they were", func() error {
			if diff := cmp.Diff(before, kernelState(t)); diff != "" {
				return fmt.Errorf("(-before +after)\n%s", diff)
			}
			return nil
		})
		eventually(t, "the pools are empty", func() error {
			_, err := lab("", "ssh", "n2", "! { find /srv -type f; lvs --noheadings -o lv_name @fabricbios; } | grep . >&2")
			return err
		})
	})
	return s
}

func (s scene) dump(t *testing.T) {
	t.Helper()
	for _, args := range [][]string{
		{"kubectl", "-n", s.namespace, "get", "pods,events"},
		{"kubectl", "-n", "fabricbios", "logs", "-l", "app.kubernetes.io/name=fabricbios", "--prefix", "--all-containers", "--tail=15"},
		{"ssh", "n1", "dmesg | tail -n 15"},
	} {
		out, err := lab("", args...)
		t.Logf("%q: %v\n%s", args, err, out)
	}
}

// start applies the examples as they ship, except that the VF comes from containerd
// rather than Multus, and returns their pods once each is doing I/O.
func (s scene) start(t *testing.T, onLoss wire.OnLoss, examples ...string) []pod {
	t.Helper()
	var suffix string
	if onLoss == wire.OnLossKeep {
		suffix = "-keep"
	}
	for _, example := range examples {
		manifest, err := os.ReadFile("../deployments/examples/" + example + ".yaml")
		if err != nil {
			t.Fatal(err)
		}
		edits := []string{"storageClassName: fabricbios", "storageClassName: fabricbios" + suffix, "fabricbios.io/rdma", "fabricbios.io/rdma" + suffix}
		if example == vf {
			edits = []string{"      containers:", "      runtimeClassName: vf" + suffix + "\n      containers:"}
		}
		must(t, strings.NewReplacer(edits...).Replace(string(manifest)), "kubectl", "-n", s.namespace, "apply", "-f", "-")
	}
	var pods []pod
	for _, example := range examples {
		pods = append(pods, s.awaitPod(t, example, "").working(t))
	}
	return pods
}

type pod struct {
	wire.Pod
	example string
}

// awaitPod returns an example's pod, other than the one with the given UID.
func (s scene) awaitPod(t *testing.T, example, notUID string) (found pod) {
	t.Helper()
	eventually(t, "the "+example+" example has a new pod", func() error {
		list := kubectl(t, "-n", s.namespace, "get", "pods", "-l", "app="+example+"-example", "-o", `jsonpath={range .items[*]}{.metadata.uid} {.metadata.name}{"\n"}{end}`)
		for line := range strings.Lines(list) {
			if uid, name, _ := strings.Cut(strings.TrimSpace(line), " "); uid != notUID {
				found = pod{wire.Pod{UID: uid, Namespace: s.namespace, Name: name}, example}
				return nil
			}
		}
		return fmt.Errorf("the pods are %q", list)
	})
	return found
}

func (s scene) replacement(t *testing.T, old pod) pod {
	t.Helper()
	return s.awaitPod(t, old.example, old.UID)
}

// output is what a pod printed: a line that starts with "ok" or "FAILED" for each attempt at I/O.
type output []string

func (p pod) output() (output, error) {
	text, err := lab("", "kubectl", "-n", p.Namespace, "logs", p.Name)
	return strings.Split(text, "\n"), err
}

func (o output) count(prefix string) int {
	return len(slices.DeleteFunc(slices.Clone(o), func(line string) bool { return !strings.HasPrefix(line, prefix) }))
}

// awaitMore waits for n more lines with a prefix than there are now.
func (p pod) awaitMore(t *testing.T, n int, prefix string) output {
	t.Helper()
	o, _ := p.output() // A pod that has not started has printed nothing.
	want := o.count(prefix) + n
	eventually(t, fmt.Sprintf("%s prints %q", p.Name, prefix), func() (err error) {
		if o, err = p.output(); err == nil && o.count(prefix) < want {
			err = fmt.Errorf("it last printed %q", o[len(o)-1])
		}
		return err
	})
	return o
}

// working checks that the pod does I/O now, and that none of its I/O ever failed.
func (p pod) working(t *testing.T) pod {
	t.Helper()
	if o := p.awaitMore(t, 2, "ok"); o.count("FAILED") > 0 {
		t.Fatalf("%s had errors:\n%s", p, strings.Join(o, "\n"))
	}
	if restarts := p.get(t, "{.status.containerStatuses[0].restartCount}"); restarts != "0" {
		t.Fatalf("%s was restarted %s times", p, restarts)
	}
	return p
}

// cutOff checks that the pod still runs, and that its I/O fails and stays failed.
func (p pod) cutOff(t *testing.T) {
	t.Helper()
	o := p.awaitMore(t, 3, "FAILED")
	first := slices.IndexFunc(o, func(line string) bool { return strings.HasPrefix(line, "FAILED") })
	if o[first:].count("ok") > 0 {
		t.Fatalf("%s had I/O succeed after a failure:\n%s", p, strings.Join(o[first:], "\n"))
	}
	t.Log(o[len(o)-1])
}

// records returns how many records the volume example has had acknowledged.
func (p pod) records(t *testing.T) (n int) {
	t.Helper()
	o, err := p.output()
	if err != nil {
		t.Fatal(err)
	}
	for _, line := range o {
		if number, ok := strings.CutPrefix(strings.TrimSuffix(line, ": record synced"), "ok "); ok {
			n, _ = strconv.Atoi(number)
		}
	}
	return n
}

// hasRecords checks that the pod started with at least n records, numbered without a gap.
func (p pod) hasRecords(t *testing.T, n int) {
	t.Helper()
	o, err := p.output()
	var found int
	if _, scanErr := fmt.Sscanf(o[0], "found %d records", &found); err != nil || scanErr != nil || found < n || n == 0 {
		t.Fatalf("%s began with %q (%v), want at least %d records", p, o[0], err, n)
	}
	for i, record := range strings.Fields(kubectl(t, "-n", p.Namespace, "exec", p.Name, "--", "cat", "/data/records")) {
		if record != strconv.Itoa(i+1) {
			t.Fatalf("record %d is %q", i+1, record)
		}
	}
}

func (p pod) get(t *testing.T, jsonpath string) string {
	t.Helper()
	return kubectl(t, "-n", p.Namespace, "get", "pod", p.Name, "-o", "jsonpath="+jsonpath)
}

func (p pod) awaitEvent(t *testing.T, reason, text string) {
	t.Helper()
	awaitEvent(t, p.Namespace, p.Name, reason, text)
}

func awaitEvent(t *testing.T, namespace, object, reason, text string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%s has a %s Event with %q", object, reason, text), func() error {
		messages := kubectl(t, "-n", namespace, "get", "events", "--field-selector", "involvedObject.name="+object+",reason="+reason, "-o", "jsonpath={.items[*].message}")
		if !strings.Contains(messages, text) {
			return fmt.Errorf("the messages are %q", messages)
		}
		return nil
	})
}
