//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/internal/pace"
)

var soak = flag.Duration("soak", 0, "how long TestSoak churns")

var daemons = []struct{ node, program, component, port string }{
	{"n1", "fabricbiosd", "provider", "7413"}, {"n2", "fabricbiosd", "provider", "7413"}, {"n1", "fabricbios-agent", "agent", "7414"},
}

// footprint returns the goroutines and descriptors of each daemon.
func footprint() (map[string]int, error) {
	counts := map[string]int{}
	for _, d := range daemons {
		out, err := lab("", "run", "curl", "-fsS", "--noproxy", "*", "http://10.77.0.1"+d.node[1:]+":"+d.port+"/metrics")
		if err != nil {
			return nil, err
		}
		for _, metric := range []string{"go_goroutines", "process_open_fds"} {
			_, rest, _ := strings.Cut(out, "\n"+metric+" ")
			text, _, _ := strings.Cut(rest, "\n")
			if counts[d.node+" "+d.component+" "+metric], err = strconv.Atoi(text); err != nil {
				return nil, fmt.Errorf("%s: %w", metric, err)
			}
		}
	}
	return counts, nil
}

// churners returns, by name, steps that each take leases, use them and give them back.
func (s scene) churners(t *testing.T) map[string]func() error {
	t.Helper()
	steps, networks := map[string]func() error{}, exampleNetworks(t)
	for _, name := range []string{"any-vf", "macvlan"} {
		sandbox := newSandbox(t, "")
		steps[name] = func() error {
			err := sandbox.try("add", networks[name])
			if err == nil {
				_, err = lab("", "ssh", "n1", "ip netns exec "+sandbox.name+" "+pingN2)
			}
			return errors.Join(err, sandbox.try("del", networks[name]))
		}
	}
	data := s.claim(t, "data", "fabricbios-keep", "32Mi")
	for name, spec := range map[string]corev1.PodSpec{
		"volume":  user("dd if=/dev/urandom of="+data.file()+" bs=4k count=1 conv=fsync", data),
		"devices": spec(container("all", units{"gpu": 1, "cxl": 1, "rdma-keep": 1}, "tenant 1")),
	} {
		spec.RestartPolicy = corev1.RestartPolicyNever
		manifest, err := json.Marshal(corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec})
		check.OK(t, err)
		steps[name] = func() error {
			_, unmade := lab(string(manifest), "kubectl", "-n", s.namespace, "create", "-f", "-")
			_, failed := lab("", "kubectl", "-n", s.namespace, "wait", "pod/"+name, "--for=jsonpath={.status.phase}=Succeeded", "--timeout=90s")
			_, kept := lab("", "kubectl", "-n", s.namespace, "delete", "pod", name)
			return errors.Join(unmade, failed, kept)
		}
	}
	return steps
}

// A kill resets a daemon's counts, so the last third has none.
func TestSoak(t *testing.T) {
	if *soak == 0 {
		t.Skip("run make soak")
	}
	s := newScene(t)
	loadGPUDriver(t)
	makeCXLRegion(t)
	steps := s.churners(t)
	for _, step := range steps { // So that the connections and libraries that stay are in the baseline.
		check.OK(t, step())
	}
	awaitNoLeases(t)
	before, err := footprint()
	check.OK(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), *soak)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer cancel()
	for name, step := range steps {
		workers.Go(func() {
			var done, failed int
			for pace.Sleep(ctx, rand.N(4*time.Second)) {
				if step() == nil {
					done++
				} else {
					failed++
				}
			}
			t.Logf("MEASURED: %s: %d cycles done, %d failed", name, done, failed)
			if done < int(*soak/(2*time.Minute)) {
				t.Errorf("%s was hardly ever leased", name)
			}
		})
	}
	kills := 0
	for until := time.Now().Add(*soak * 2 / 3); pace.Sleep(ctx, rand.N(time.Minute)) && time.Now().Before(until); kills++ {
		d := daemons[rand.N(len(daemons))]
		signal(t, "KILL", d.node, d.program)
		// A new pod has no back-off to wait out.
		kubectl(t, "-n", "fabricbios", "delete", "pods", "-l", "app.kubernetes.io/component="+d.component, "--field-selector", "spec.nodeName="+d.node)
		kubectl(t, "-n", "fabricbios", "rollout", "status", "daemonset/fabricbios-"+d.component, "--timeout=4m")
	}
	workers.Wait()

	for _, step := range steps {
		check.OK(t, step())
	}
	awaitNoLeases(t)
	eventually(t, "the daemons are as small as they were", func() error {
		after, err := footprint()
		for name, n := range after {
			if n > before[name]+2 { // A timer or a probe may be caught at work.
				err = errors.Join(err, fmt.Errorf("%s went from %d to %d", name, before[name], n))
			}
		}
		t.Logf("MEASURED: %d kills; before %v, after %v", kills, before, after)
		return err
	})
	check.Equal(t, on(t, "n1", "ip -all netns exec ip -o link | grep net1 || true; ls /run/fabricbios-provider/reaped"), "")
}
