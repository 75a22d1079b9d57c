# shellcheck shell=bash
# Builds what the lab keeps between runs: Kubernetes, the guest tree and its disk.

KUBERNETES_VERSION=1.34.3
HELM_VERSION=4.2.0
KUBERNETES_PROGRAMS=(kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl)
GUEST_PACKAGES=linux-image-amd64,qemu-system-x86,kmod,udev,iproute2,iputils-ping,nftables,iptables,\
conntrack,procps,util-linux,mount,e2fsprogs,xfsprogs,lvm2,thin-provisioning-tools,ktls-utils,\
nvme-cli,rdma-core,ibverbs-utils,ibverbs-providers,fio,iperf3,\
containerd,crun,containernetworking-plugins,etcd-server,pciutils,cxl,busybox-static,openssh-server

# cached NAME INPUTS FUNCTION runs FUNCTION unless it has already finished with the same INPUTS.
cached() {
  local stamp=$LAB/$1.stamp sum
  sum=$(sha256sum <<<"$2")
  [[ -e $stamp && $(<"$stamp") == "$sum" ]] && return
  rm -f "$stamp"
  "$3"
  echo "$sum" >"$stamp"
}

build_lab() {
  [[ $(uname -m) == x86_64 ]] || die "the lab runs on x86-64 only"
  need mmdebstrap:mmdebstrap /usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring \
    ip:iproute2 ssh:openssh-client openssl:openssl mke2fs:e2fsprogs curl:curl gcc:gcc /usr/include/infiniband/verbs.h:libibverbs-dev
  cached kubernetes "$KUBERNETES_VERSION $HELM_VERSION ${FABRICBIOS_KUBERNETES_DIR:-}" fetch_kubernetes
  cached tree "$GUEST_PACKAGES" build_tree
  cached disk "$(cat "$LAB"/{kubernetes,tree}.stamp "$HERE"/guest/*)" build_disk
  cached initrd "$(cat "$LAB/tree.stamp" "$HERE/guest/initrd-init"; declare -f build_initrd)" build_initrd
}

fetch_kubernetes() {
  step "Fetching Kubernetes $KUBERNETES_VERSION and Helm"
  rm -rf "$LAB/k8s"
  if [[ -n ${FABRICBIOS_KUBERNETES_DIR:-} ]]; then
    local program
    for program in "${KUBERNETES_PROGRAMS[@]}" helm; do
      install -D "$FABRICBIOS_KUBERNETES_DIR/$program" "$LAB/k8s/bin/$program"
    done
  elif command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$LAB/k8s" -c conda-forge \
      kubernetes-{server,node,client}="$KUBERNETES_VERSION" kubernetes-helm="$HELM_VERSION"
  else
    download_releases
  fi
}

download_releases() {
  local program helm=https://get.helm.sh/helm-v$HELM_VERSION-linux-amd64.tar.gz
  mkdir -p "$LAB/k8s/bin"
  for program in "${KUBERNETES_PROGRAMS[@]}"; do
    download "https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/amd64/$program" .sha256 "$LAB/k8s/bin/$program"
  done
  download "$helm" .sha256sum "$LAB/k8s/helm.tar.gz"
  tar -xzf "$LAB/k8s/helm.tar.gz" -C "$LAB/k8s/bin" --strip-components 1 linux-amd64/helm
  chmod +x "$LAB"/k8s/bin/*
}

# download URL CHECKSUM_SUFFIX FILE
download() {
  curl -fL --progress-bar "$1" -o "$3" ||
    die "cannot download $1; install micromamba, or name a folder of binaries in FABRICBIOS_KUBERNETES_DIR"
  echo "$(curl -fsSL "$1$2" | cut -c1-64)  $3" | sha256sum --check --quiet
}

build_tree() {
  step "Building the Debian 13 guest tree (about 2 minutes, once)"
  rm -rf --one-file-system "$LAB/tree"
  # The private mount namespace keeps the host's /dev out of a tree left half built.
  unshare --mount mmdebstrap --quiet --variant=apt --include="$GUEST_PACKAGES" \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg trixie "$LAB/tree"
}

build_disk() {
  step "Building the guest disk"
  local tree=$LAB/tree
  rm -f "$LAB"/ssh-key{,.pub} "$LAB/disk.img"
  ssh-keygen -q -t ed25519 -N '' -C lab -f "$LAB/ssh-key"
  mkdir -p "$tree"/{share,lab,opt/cni/bin,srv/{default,xfs}}
  cp "$tree"/usr/lib/cni/{loopback,ptp,host-local,static} "$tree/opt/cni/bin/"
  install -D -m 600 "$LAB/ssh-key.pub" "$tree/root/.ssh/authorized_keys"
  install "$LAB"/k8s/bin/{kubelet,kube-proxy} "$HERE"/guest/lab-{init,join} "$tree/usr/local/bin/"
  install -D -m 644 "$HERE/guest/containerd.toml" "$tree/etc/containerd/config.toml"
  install -m 644 "$HERE/guest/kubelet.yaml" "$tree/etc/"
  : >"$tree/etc/resolv.conf"
  # tlshd refuses a peer that has no name.
  printf '%s\n' '127.0.0.1 localhost' '10.77.0.11 n1' '10.77.0.12 n2' >"$tree/etc/hosts"
  # There is no udev, and no dmeventd.
  echo 'activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }' >"$tree/etc/lvm/lvmlocal.conf"
  mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$tree" "$LAB/disk.img" 12G >/dev/null
}

# Debian's initrd takes half a minute to unpack and run under emulation. This one
# has only the modules that mount the disk, numbered in the order that they load.
build_initrd() {
  local root=$LAB/initrd kernel module n=10
  kernel=$(basename "$LAB"/tree/usr/lib/modules/*)
  rm -rf "$root" && mkdir -p "$root"/{dev,root}
  install "$LAB/tree/usr/bin/busybox" "$root/busybox"
  install "$HERE/guest/initrd-init" "$root/init"
  while read -r module; do
    "$root/busybox" xzcat "$LAB/tree$module" >"$root/$n.ko"
    n=$((n + 1))
  done < <(chroot "$LAB/tree" modprobe -S "$kernel" --show-depends -a virtio_pci virtio_blk ext4 |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}')
  (cd "$root" && find . | ./busybox cpio -o -H newc >"$LAB/initrd.img")
}
