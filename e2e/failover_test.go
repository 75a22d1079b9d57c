//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/audit"
)

// A record is its number and its node. Its acknowledgement goes to the node's own
// disk too, because a pod's log is deleted with the pod.
const recorder = `touch /data/records; n=$(wc -l </data/records)
	append() { echo $n $NODE | dd of=$1 oflag=append conv=notrunc,fsync status=none; }
	while n=$((n + 1)); do
		if append /data/records; then append /acknowledged; echo ok $n; else echo FAILED $n; fi
		sleep 0.5
	done`

// startRecorder runs a StatefulSet that prefers n1.
func (s scene) startRecorder(t *testing.T) (pod, claim) {
	t.Helper()
	data := s.claim(t, "data", s.class(t, "failover", parameters{"pool": "thin", "failover": "true"}), "32Mi")
	spec, labels := user(recorder, data), map[string]string{"app": "recorder-example"}
	spec.Tolerations = []corev1.Toleration{{Key: "lab", Operator: corev1.TolerationOpExists}}
	spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
		Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{"n1"}}}},
	}}}}
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: "log", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/var/tmp/acknowledged"}}})
	c := &spec.Containers[0]
	c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "log", MountPath: "/acknowledged"})
	c.Env = []corev1.EnvVar{{Name: "NODE", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "spec.nodeName"}}}}
	for _, node := range []string{"n1", "n2"} {
		on(t, node, ": >/var/tmp/acknowledged")
	}
	s.create(t, appsv1.StatefulSet{
		TypeMeta: metav1.TypeMeta{APIVersion: "apps/v1", Kind: "StatefulSet"}, ObjectMeta: metav1.ObjectMeta{Name: "recorder"},
		Spec: appsv1.StatefulSetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec}},
	})
	p := s.awaitPod(t, "recorder", "").working(t)
	check.Equal(t, p.get(t, "{.spec.nodeName}"), "n1")
	return p, data
}

func parseTime(t *testing.T, text string) time.Time {
	t.Helper()
	parsed, err := time.Parse(time.RFC3339Nano, text)
	check.OK(t, err)
	return parsed
}

// awaitReady returns when a node's Ready condition took a status.
func awaitReady(t *testing.T, node, status string) time.Time {
	t.Helper()
	return parseTime(t, kubectl(t, "wait", "node/"+node, "--for=condition=Ready="+status, "--timeout=3m", "-o", `jsonpath={.status.conditions[?(@.type=="Ready")].lastTransitionTime}`))
}

// started returns when a pod was created, and when it had its first write acknowledged.
func (p pod) started(t *testing.T) (created, wrote time.Time) {
	t.Helper()
	stamp, _, _ := strings.Cut(kubectl(t, "-n", p.Namespace, "logs", "--timestamps", p.Name), " ")
	return parseTime(t, p.get(t, "{.metadata.creationTimestamp}")), parseTime(t, stamp)
}

func TestFailoverFromACutOffNode(t *testing.T) {
	failOver(t, func() func() {
		must(t, "", "cable", "n1", "down")
		return func() { must(t, "", "cable", "n1", "up") }
	})
}

func TestFailoverFromAKilledNode(t *testing.T) {
	failOver(t, func() func() {
		must(t, "", "crash", "n1")
		return func() { rejoin(t, "n1") }
	})
}

// This pod goes on writing, and its agent renewing, up to the very revocation.
func TestFailoverFromANodeThatStillWrites(t *testing.T) {
	failOver(t, func() func() { return block(t, "tcp dport 6443 drop") })
}

func failOver(t *testing.T, fault func() (mend func())) {
	slow(t)
	s := newScene(t)
	old, data := s.startRecorder(t)
	old.delete(t)
	old = s.replacement(t, old).working(t)
	created, wrote := old.started(t)
	ordinary, sums, l := wrote.Sub(created), old.fill(t, data), leasesOf(t, old)[0]

	faulted := time.Now()
	mend := sync.OnceFunc(fault())
	t.Cleanup(mend)
	notReady := awaitReady(t, "n1", "Unknown")
	next := s.replacement(t, old).working(t)
	created, wrote = next.started(t)
	t.Logf("MEASURED: %.0f s from the fault to the first write: %.0f to NotReady, %.0f to the new pod, %.0f to start it; an ordinary start takes %.0f",
		wrote.Sub(faulted).Seconds(), notReady.Sub(faulted).Seconds(), created.Sub(notReady).Seconds(), wrote.Sub(created).Seconds(), ordinary.Seconds())
	check.Equal(t, next.get(t, "{.spec.nodeName}"), "n2")
	next.awaitEvent(t, "FailedOver", "n1")

	mend()
	awaitReady(t, "n1", "True")
	awaitDetached(t)
	story := storiesOf(t, l)[0]
	story.want(t, audit.Bind, audit.Revoke, audit.Teardown)
	check.Equal(t, leasesOf(t, next.working(t))[0].Holder, "n2")

	// A fresh mount reads what is on the disk, which is where a late write of n1 would be.
	acknowledged := on(t, "n1", "cat /var/tmp/acknowledged") + "\n" + on(t, "n2", "cat /var/tmp/acknowledged")
	kubectl(t, "-n", s.namespace, "delete", "statefulset", "recorder", "--cascade=foreground")
	awaitNoLeases(t)
	on(t, "n2", "e2fsck -fn /dev/lab/vol."+data.volumeName(t))
	reader := s.run(t, "reader", idler(data)).running(t)
	check.Equal(t, reader.sums(t, data), sums)
	check.OK(t, checkRecords(strings.Split(reader.exec(t, "cat /data/records"), "\n"), strings.Split(acknowledged, "\n")))
}

func checkRecords(records, acknowledged []string) error {
	firstOfN2 := slices.IndexFunc(records, func(r string) bool { return strings.HasSuffix(r, " n2") })
	if firstOfN2 < 1 {
		return fmt.Errorf("the records are not of both nodes: %q", records)
	}
	for i, record := range records {
		want := strconv.Itoa(i+1) + " n1"
		if i >= firstOfN2 {
			want = strconv.Itoa(i+1) + " n2"
		}
		if record != want {
			return fmt.Errorf("found the record %q in place of %q", record, want)
		}
	}
	for _, record := range acknowledged {
		if !slices.Contains(records, record) {
			return fmt.Errorf("the record %q was acknowledged, and is lost", record)
		}
	}
	return nil
}

func TestFailoverHoldsBackInAMassOutage(t *testing.T) {
	slow(t)
	s := newScene(t)
	p, _ := s.startRecorder(t)
	leases := leasesOf(t, p)
	resume := sync.OnceFunc(func() {
		for _, node := range []string{"n2", "n1"} {
			on(t, node, "kill -CONT $(cat /run/kubelet.pid)")
			awaitReady(t, node, "True")
		}
	})
	t.Cleanup(resume)
	on(t, "n2", "kill -STOP $(cat /run/kubelet.pid)")
	time.Sleep(10 * time.Second) // Heartbeats are that far apart, and n1 must not go first and alone.
	on(t, "n1", "kill -STOP $(cat /run/kubelet.pid)")

	p.awaitEvent(t, "FailoverHeld", "2 of 2 nodes")
	resume()
	check.Equal(t, leasesOf(t, p.working(t)), leases)
}
