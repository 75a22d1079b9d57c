//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/agentapi"
	"fabricbios.io/fabricbios/pkg/wire"
)

// programs is where n1 and its tenants have the C examples, the CUDA tenant and busybox.
const programs = "/opt/tests"

const frozen = programs + "/frozen"

var compile = sync.OnceValue(func() error {
	cmd := exec.Command("programs/build.sh", filepath.Join(os.Getenv("FABRICBIOS_LAB_DIR"), "run/share/programs"))
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	_, err := lab("", "ssh", "n1", "install -D -t "+programs+" /share/programs/* /usr/bin/busybox")
	return err
})

// units are a container's limits, by the last part of the resource's name.
type units map[string]int64

// container runs a shell script in an image that has a C library, libibverbs and no GPU driver.
func container(name string, limits units, script string) corev1.Container {
	c := corev1.Container{
		Name: name, Image: "fabricbios:0.1.0", Command: []string{"sh", "-c", script},
		Env:          []corev1.EnvVar{{Name: "PATH", Value: "/usr/bin:" + programs}},
		VolumeMounts: []corev1.VolumeMount{{Name: "programs", MountPath: programs}},
		Resources:    corev1.ResourceRequirements{Limits: corev1.ResourceList{}},
	}
	for name, n := range limits {
		c.Resources.Limits[corev1.ResourceName("fabricbios.io/"+name)] = *resource.NewQuantity(n, resource.DecimalSI)
	}
	return c
}

func spec(containers ...corev1.Container) corev1.PodSpec {
	return corev1.PodSpec{
		Containers: containers, TerminationGracePeriodSeconds: new(int64(1)), AutomountServiceAccountToken: new(false),
		Volumes: []corev1.Volume{{Name: "programs", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: programs}}}},
	}
}

func (s scene) create(t *testing.T, object any) (uid string) {
	t.Helper()
	check.OK(t, compile())
	manifest, err := json.Marshal(object)
	check.OK(t, err)
	return must(t, string(manifest), "kubectl", "-n", s.namespace, "create", "-f", "-", "-o", "jsonpath={.metadata.uid}")
}

// run creates a bare pod, which lands on n1.
func (s scene) run(t *testing.T, name string, spec corev1.PodSpec) pod {
	t.Helper()
	uid := s.create(t, corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec})
	return pod{Pod: wire.Pod{UID: uid, Namespace: s.namespace, Name: name}}
}

func (p pod) delete(t *testing.T, flags ...string) {
	t.Helper()
	kubectl(t, append([]string{"-n", p.Namespace, "delete", "pod", p.Name}, flags...)...)
}

// exec runs a script in the pod's first container.
func (p pod) exec(t *testing.T, script string) string {
	t.Helper()
	return kubectl(t, "-n", p.Namespace, "exec", p.Name, "--", "sh", "-c", script)
}

// bindings reads the directories that a variable lists.
func (p pod) bindings(t *testing.T, variable string) (bindings []agentapi.Binding) {
	t.Helper()
	files := json.NewDecoder(strings.NewReader(p.exec(t, "IFS=:; for dir in $"+variable+"; do busybox cat $dir/binding.json; done")))
	for files.More() {
		var b agentapi.Binding
		check.OK(t, files.Decode(&b))
		bindings = append(bindings, b)
	}
	return bindings
}

// began checks the first line that the pod's container printed.
func (p pod) began(t *testing.T, want string) pod {
	t.Helper()
	if o := p.awaitMore(t, 1, "ok"); !strings.HasPrefix(o[0], want) {
		t.Fatalf("%s began with %q, want %q", p, o[0], want)
	}
	return p
}

// awaitStatus waits for a field of the pod to have a value.
func (p pod) awaitStatus(t *testing.T, jsonpath, want string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%s has %s at %s", p.Name, want, jsonpath), func() error {
		if got := p.get(t, jsonpath); got != want {
			return fmt.Errorf("it has %q", got)
		}
		return nil
	})
}

func (p pod) awaitKilled(t *testing.T, container string) {
	t.Helper()
	p.awaitStatus(t, `{.status.containerStatuses[?(@.name=="`+container+`")].lastState.terminated.exitCode}`, "137")
}

// crash kills a container, and waits for the kubelet to start it again.
func (p pod) crash(t *testing.T, container string) {
	t.Helper()
	status := `{.status.containerStatuses[?(@.name=="` + container + `")]`
	_, id, _ := strings.Cut(p.get(t, status+".containerID}"), "://")
	on(t, "n1", "echo 1 >$(find /sys/fs/cgroup -name "+id+")/cgroup.kill")
	p.awaitStatus(t, status+".restartCount} "+status+".started}", "1 true")
}

// leases returns the pod's leases, by resource.
func (p pod) leases(t *testing.T) []lease {
	t.Helper()
	held := slices.DeleteFunc(query[[]lease](t, "lease", "list"), func(l lease) bool { return !slices.Contains(l.Pods, p.Pod) })
	slices.SortStableFunc(held, func(a, b lease) int { return strings.Compare(a.Resource, b.Resource) })
	return held
}

func awaitAllocatable(t *testing.T, name string, want int) {
	t.Helper()
	eventually(t, fmt.Sprintf("n1 offers %d of %s", want, name), func() error {
		if got := kubectl(t, "get", "node", "n1", "-o", `jsonpath={.status.allocatable.fabricbios\.io/`+name+`}`); got != strconv.Itoa(want) {
			return fmt.Errorf("it offers %q", got)
		}
		return nil
	})
}

// freezeFilesystem mounts one at frozen. A write to it cannot be killed, like a call into a hung driver.
func freezeFilesystem(t *testing.T) (thaw func()) {
	t.Helper()
	check.OK(t, compile())
	on(t, "n1", "truncate -s 16M /tmp/frozen.img; mkfs.ext4 -qF /tmp/frozen.img; modprobe loop; mount --mkdir -o loop /tmp/frozen.img "+frozen+"; fsfreeze -f "+frozen)
	thaw = sync.OnceFunc(func() { on(t, "n1", "fsfreeze -u "+frozen+"; umount -l "+frozen) })
	t.Cleanup(thaw)
	return thaw
}

// An offer is an entry of fabricctl resource list.
type offer struct{ ID, Provider, State, Reason string }

// awaitOffer waits for the first of n1's resources with a prefix to be in a state.
func awaitOffer(t *testing.T, prefix, state string) (found offer) {
	t.Helper()
	eventually(t, prefix+" is "+state, func() error {
		all := query[[]offer](t, "resource", "list")
		i := slices.IndexFunc(all, func(o offer) bool { return o.Provider == "n1" && strings.HasPrefix(o.ID, prefix) })
		if i < 0 || all[i].State != state {
			return fmt.Errorf("the resources are %+v", all)
		}
		found = all[i]
		return nil
	})
	return found
}
