# shellcheck shell=bash
# The lab's network and its two guests. Every link, address and process lives in
# one network namespace.
#
#   br0 10.77.0.0/24  eth0, virtio: the cluster, NVMe/TCP and soft-RoCE
#   br1 10.78.0.0/24  eth1, igb: seven VFs a node

in_lab() { ip netns exec "$NETNS" "$@"; }

guest() {
  [[ ${1:-} == n[12] ]] || die "name a node: ${NODES[*]}"
  in_lab ssh -q -F none -i "$LAB/ssh-key" -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
    -o ConnectTimeout=20 -o ControlMaster=auto -o ControlPath="$LAB/run/ssh-$1" -o ControlPersist=yes \
    "root@10.77.0.1${1#n}" "${@:2}" 9>&-
}

# daemon NAME COMMAND... starts COMMAND in the lab, detached from the terminal.
daemon() {
  setsid --fork ip netns exec "$NETNS" "${@:2}" >"$LAB/logs/$1.log" 2>&1 </dev/null 9>&-
}

# tree_daemon NAME COMMAND... does so in the guest tree, with the lab at /lab.
# The bind mounts stay in the mount namespace that `ip netns exec` makes.
tree_daemon() {
  # shellcheck disable=SC2016 # The inner shell expands these.
  daemon "$1" sh -c 'mount --rbind /dev "$0/tree/dev" && mount -t proc none "$0/tree/proc" &&
    mount --bind "$0" "$0/tree/lab" && exec chroot "$0/tree" "$@"' "$LAB" "${@:2}"
}

start_network() {
  local net node
  rm -rf "$LAB/logs"
  mkdir -p "$LAB"/{logs,run/share}
  chmod 700 "$LAB/run"
  ip netns add "$NETNS"
  in_lab ip link set lo up
  for net in 0 1; do
    in_lab ip link add "br$net" up type bridge
    in_lab ip addr add "10.$((77 + net)).0.1/24" dev "br$net"
    for node in "${NODES[@]}"; do
      in_lab ip tuntap add "$node-$net" mode tap
      in_lab ip link set "$node-$net" master "br$net" up
    done
  done
}

start_guests() {
  step "Booting ${NODES[*]}"
  local node
  truncate -s 2G "$LAB/tree/tmp/xfs.img" "$LAB/run/lvm.img"
  chroot "$LAB/tree" mkfs.xfs -qf /tmp/xfs.img
  mv "$LAB/tree/tmp/xfs.img" "$LAB/run/"
  for node in "${NODES[@]}"; do start_guest "$node"; done
}

# QEMU comes from the guest tree, because versions before 8 have no igb.
start_guest() {
  # Emulation is fastest with one CPU that has neither AVX nor byte-wise string moves.
  # Linux commits no CXL region if it sees the hypervisor flag.
  local node=$1 n=${1#n} accel=(-accel tcg -cpu "Westmere,-hypervisor" -smp 1)
  # Coarse timers spare it the Go runtime's 20 µs sleeps.
  local quick="highres=off mitigations=off init_on_alloc=0 norandmaps nowatchdog apparmor=0 audit=0 cryptomgr.notests tsc=reliable quiet"
  # Interrupt remapping would cost KVM its in-kernel interrupt controller.
  local iommu="intel_iommu=on iommu=pt vfio_iommu_type1.allow_unsafe_interrupts=1"
  # /dev/kvm can exist on a CPU that cannot use it.
  if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then accel=(-accel kvm -cpu "host,-hypervisor" -smp 2); fi
  local disk disks=(disk.img run/images.img) drives=()
  if [[ $node == n2 ]]; then disks+=(run/xfs.img run/lvm.img); fi
  for disk in "${!disks[@]}"; do
    drives+=(-drive "file=/lab/${disks[disk]},format=raw,if=none,id=disk$disk,snapshot=on" -device "virtio-blk-pci,drive=disk$disk")
  done
  tree_daemon "$node" qemu-system-x86_64 "${accel[@]}" -m 3G,maxmem=8G,slots=4 -machine q35,cxl=on \
    -nodefaults -display none -serial stdio -kernel /vmlinuz -initrd /lab/initrd.img \
    -append "console=ttyS0 $quick $iommu lab_node=$n" \
    -device intel-iommu,intremap=off "${drives[@]}" \
    -fsdev local,id=share,path=/lab/run/share,security_model=none -device virtio-9p-pci,fsdev=share,mount_tag=share \
    -device virtio-rng-pci \
    -netdev "tap,id=cluster,ifname=$node-0,script=no,downscript=no" -device "virtio-net-pci,netdev=cluster,mac=52:54:00:00:00:0$n" \
    -device pcie-root-port,id=slot1,slot=1 \
    -netdev "tap,id=fabric,ifname=$node-1,script=no,downscript=no" -device "igb,bus=slot1,netdev=fabric,mac=52:54:00:00:01:0$n" \
    -object memory-backend-ram,id=cxlmem,share=on,size=256M -device pxb-cxl,bus_nr=52,bus=pcie.0,id=cxl.1 \
    -device cxl-rp,port=0,bus=cxl.1,id=cxlrp,chassis=1,slot=2 -device cxl-type3,bus=cxlrp,volatile-memdev=cxlmem \
    -M cxl-fmw.0.targets.0=cxl.1,cxl-fmw.0.size=4G
}

stop_machines() {
  if [[ -e /run/netns/$NETNS ]]; then
    step "Stopping the lab"
    await 30 "the lab's processes to end" kill_lab_processes
    ip netns del "$NETNS"
  fi
  rm -rf --one-file-system "$LAB/run"
}

# kill_lab_processes succeeds once there is none left.
kill_lab_processes() {
  local pids
  mapfile -t pids < <(ip netns pids "$NETNS")
  ((${#pids[@]} == 0)) && return 0
  kill -KILL "${pids[@]}"
  return 1
}
