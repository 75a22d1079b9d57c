#!/bin/bash
# Leases a macvlan to a stand-in pod, revokes it, and shows the traffic stop.
# Everything runs in namespaces of its own, which take it all with them when it ends.
#
# usage: try.sh BIN_DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
BIN=$1

if [[ ${2:-} != inside ]]; then
  need ip:iproute2 ping:iputils-ping unshare:util-linux
  go -C "$REPO" build -o "$BIN/ipam/" github.com/containernetworking/plugins/plugins/ipam/host-local
  isolate=(unshare --net --mount --pid --fork --mount-proc --kill-child)
  ((EUID == 0)) || isolate+=(--user --map-root-user)
  "${isolate[@]}" true || die "cannot make namespaces; allow unprivileged user namespaces, or run this as root"
  exec "${isolate[@]}" "$0" "$BIN" inside
fi

trap 'exit 130' INT TERM # PID 1 ignores them otherwise.
mount -t tmpfs none /run
STATE=/run/try
fabricctl() { "$BIN/fabricctl" --state-dir "$STATE" "$@"; }
pod() { ip netns exec pod "$@"; }
cni() {
  CNI_COMMAND=$1 CNI_CONTAINERID=try CNI_NETNS=/run/netns/pod CNI_IFNAME=net1 CNI_PATH=$BIN/ipam "$BIN/fabricbios-cni" <<JSON
{"cniVersion": "1.1.0", "name": "try", "type": "fabricbios", "master": "uplink", "leaseTTL": "3s", "agentSocket": "$STATE/agent.sock",
 "ipam": {"type": "host-local", "dataDir": "$STATE/ipam", "subnet": "10.99.0.0/24"}}
JSON
}

step "Starting fabricbiosd and fabricbios-agent, a pod, and a peer at 10.99.0.1"
ip link set lo up
ip netns add pod
ip netns add peer
ip link add uplink up type veth peer name eth0 netns peer
ip -n peer addr add 10.99.0.1/24 dev eth0
ip -n peer link set eth0 up
"$BIN/fabricbiosd" --dev --state-dir "$STATE" --node-name node --log-level error &
"$BIN/fabricbios-agent" --dev --state-dir "$STATE" --log-level error &
await 30 "the agent" cni STATUS

step "CNI ADD leases the pod a macvlan, for 3 s at a time"
cni ADD >/dev/null
fabricctl lease list

step "The pod's traffic is native, and outlasts the TTL because the agent renews"
pod ping -c 6 10.99.0.1

step "fabricctl lease revoke"
fabricctl lease revoke "$(fabricctl lease list | awk 'NR == 2 {print $1}')"

step "The traffic has stopped"
if pod ping -c 1 -W 1 10.99.0.1; then die "the pod still reaches its peer"; fi

step "The pod cannot lease the link again"
cni DEL
if cni ADD; then die "the pod got a new lease"; fi
echo

step "fabricctl audit"
fabricctl audit
