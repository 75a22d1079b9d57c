//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/plugins/csi"
)

const fsType = "csi.storage.k8s.io/fstype"

type parameters = map[string]string

// class makes a StorageClass that lasts as long as the test, and returns its name.
func (s scene) class(t *testing.T, name string, p parameters, edits ...func(*storagev1.StorageClass)) string {
	t.Helper()
	class := storagev1.StorageClass{
		TypeMeta: metav1.TypeMeta{APIVersion: "storage.k8s.io/v1", Kind: "StorageClass"}, ObjectMeta: metav1.ObjectMeta{Name: s.namespace + "-" + name},
		Provisioner: csi.DriverName, Parameters: p, AllowVolumeExpansion: new(true),
	}
	for _, edit := range edits {
		edit(&class)
	}
	s.create(t, class)
	t.Cleanup(func() { kubectl(t, "delete", "storageclass", class.Name) })
	return class.Name
}

// A claim is at /NAME in the pods that use it: a directory, or a device.
type claim struct{ corev1.PersistentVolumeClaim }

type claimOption = func(*corev1.PersistentVolumeClaimSpec)

func rawBlock(c *corev1.PersistentVolumeClaimSpec) { c.VolumeMode = new(corev1.PersistentVolumeBlock) }

func accessMode(mode corev1.PersistentVolumeAccessMode) claimOption {
	return func(c *corev1.PersistentVolumeClaimSpec) { c.AccessModes[0] = mode }
}

func (s scene) claim(t *testing.T, name, class, size string, options ...claimOption) claim {
	t.Helper()
	c := corev1.PersistentVolumeClaim{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"}, ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &class, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}},
		},
	}
	for _, option := range options {
		option(&c.Spec)
	}
	s.create(t, c)
	return claim{c}
}

func (c claim) isBlock() bool { return c.Spec.VolumeMode != nil }
func (c claim) path() string  { return "/" + c.Name }

// file is where a test keeps its data on the claim.
func (c claim) file() string {
	if c.isBlock() {
		return c.path()
	}
	return c.path() + "/file"
}

func (c claim) volumeName(t *testing.T) string {
	t.Helper()
	return kubectl(t, "-n", c.Namespace, "wait", "pvc/"+c.Name, "--for=jsonpath={.status.phase}=Bound", "--timeout=3m", "-o", "jsonpath={.spec.volumeName}")
}

func (c claim) handle(t *testing.T) string {
	t.Helper()
	return kubectl(t, "get", "pv", c.volumeName(t), "-o", "jsonpath={.spec.csi.volumeHandle}")
}

func (c claim) awaitRefusal(t *testing.T, text string) {
	t.Helper()
	awaitEvent(t, c.Namespace, c.Name, "ProvisioningFailed", text)
	kubectl(t, "-n", c.Namespace, "delete", "pvc", c.Name)
}

// user runs a script in busybox, with the claims.
func user(script string, claims ...claim) corev1.PodSpec {
	s := spec(corev1.Container{Name: "user", Image: "docker.io/library/busybox:1.37", Command: []string{"sh", "-c", script}})
	s.Volumes = nil
	for _, c := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: c.Name}}
		s.Volumes = append(s.Volumes, corev1.Volume{Name: c.Name, VolumeSource: source})
		if container := &s.Containers[0]; c.isBlock() {
			container.VolumeDevices = append(container.VolumeDevices, corev1.VolumeDevice{Name: c.Name, DevicePath: c.path()})
		} else {
			container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: c.Name, MountPath: c.path()})
		}
	}
	return s
}

func idler(claims ...claim) corev1.PodSpec { return user("exec sleep inf", claims...) }

// writer keeps writing to each claim, past the part that fill uses. It prints "ok" or "FAILED" for each write.
func writer(claims ...claim) corev1.PodSpec {
	var files []string
	for _, c := range claims {
		files = append(files, c.file())
	}
	return user(`while sleep 1; do for f in `+strings.Join(files, " ")+`; do
		dd if=/dev/urandom of=$f bs=4k seek=256 count=1 conv=notrunc,fsync 2>/dev/null && echo ok $f || echo FAILED $f; done; done`, claims...)
}

func (p pod) running(t *testing.T) pod {
	t.Helper()
	p.awaitStatus(t, "{.status.phase}", "Running")
	return p
}

// fill writes a random MiB to each claim, and returns the checksums.
func (p pod) fill(t *testing.T, claims ...claim) []string {
	t.Helper()
	return p.forEach(t, `head -c 1048576 /dev/urandom >/dev/shm/data; dd if=/dev/shm/data of=%s bs=1M conv=notrunc,fsync status=none; md5sum </dev/shm/data`, claims)
}

// sums reads that MiB past the page cache.
func (p pod) sums(t *testing.T, claims ...claim) []string {
	t.Helper()
	return p.forEach(t, `dd if=%s bs=1M count=1 iflag=direct status=none | md5sum`, claims)
}

func (p pod) forEach(t *testing.T, format string, claims []claim) []string {
	t.Helper()
	script := "set -eo pipefail"
	for _, c := range claims {
		script += "; " + fmt.Sprintf(format, c.file())
	}
	return strings.Split(p.exec(t, script), "\n")
}

const (
	controllerSocket = "/var/lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/csi/csi.sock"
	nodeSocket       = "/var/lib/kubelet/plugins_registry/" + csi.DriverName + ".sock"
)

// forward returns an address here for a socket on a node.
func forward(t *testing.T, node, socket string) string {
	t.Helper()
	local := filepath.Join(os.Getenv("FABRICBIOS_LAB_DIR"), "run", node+"-csi.sock")
	check.OK(t, os.RemoveAll(local))
	on(t, node, "ln -sf "+socket+" /run/csi.sock")
	must(t, "", "ssh", node, "-O", "forward", "-L", local+":/run/csi.sock")
	t.Cleanup(func() { must(t, "", "ssh", node, "-O", "cancel", "-L", local+":/run/csi.sock") })
	return "unix://" + local
}

func dial(t *testing.T, node, socket string) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(forward(t, node, socket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check.OK(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func startTLSDaemon(t *testing.T, node string) {
	t.Helper()
	on(t, node, "modprobe -a nvme-tcp nvmet-tcp tls; pidof tlshd || setsid --fork tlshd -s >/var/log/tlshd.log 2>&1 </dev/null")
}

// block has n1 drop the packets that a rule of nftables matches, until the test ends.
func block(t *testing.T, rule string) (unblock func()) {
	t.Helper()
	on(t, "n1", "nft 'add table inet test; add chain inet test out { type filter hook output priority 0; }; add rule inet test out "+rule+"'")
	unblock = func() { on(t, "n1", "nft destroy table inet test") }
	t.Cleanup(unblock)
	return unblock
}
