#!/bin/bash
# Starts the example pods on the lab's cluster, shows their I/O, revokes each lease
# and shows the I/O stop. Run it with make demo.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

EXAMPLES=(volume vf rdma)
NAMESPACE=demo-$$
kubectl() { "$REPO/e2e/lab/lab.sh" kubectl --namespace "$NAMESPACE" "$@"; }
fabricctl() { "$REPO/e2e/lab/lab.sh" fabricctl "$@"; }

# last_line EXAMPLE PREFIX prints the pod's last line, if it starts with PREFIX.
last_line() {
  sleep 1
  kubectl logs "deployment/$1-example" --tail 1 | grep "^$2"
}

show() {
  local example
  for example in "${EXAMPLES[@]}"; do
    await 300 "the $example pod to print '$1'" last_line "$example" "$1"
    printf '%-7s %s\n' "$example:" "$AWAITED"
  done
}

clean_up() { kubectl delete namespace "$NAMESPACE" --wait=false &>/dev/null; }

step "Starting three pods on n1: with a volume on n2, with a VF, and with RDMA memory on n2"
kubectl create namespace "$NAMESPACE" >/dev/null
on_exit clean_up
# The lab's "-keep" classes leave a pod running when it loses its lease, so that there is
# something to see. The lab has no Multus, and gives a pod its VF by runtime class.
for example in "${EXAMPLES[@]}"; do
  sed -e 's|storageClassName: fabricbios|&-keep|' -e 's|fabricbios.io/rdma|&-keep|' \
    -e '/cni.cncf.io/ {n; s|$|\n      runtimeClassName: vf-keep|}' "$REPO/deployments/examples/$example.yaml" | kubectl apply -f -
done

step "Their I/O"
show ok

step "fabricctl lease list"
fabricctl lease list

step "fabricctl lease revoke"
# The RDMA pod keeps the lease on its own node's NIC, whose end would kill it.
for lease in $(fabricctl lease list | awk -v pods="^$NAMESPACE/" '$6 ~ pods && !/ nic\// {print $1}'); do
  fabricctl lease revoke "$lease" --note demo
done

step "Their I/O now"
show FAILED

step "The pods still run, and were told"
kubectl get pods
kubectl get events --field-selector reason=LeaseLost --output custom-columns=POD:.involvedObject.name,MESSAGE:.message

step "fabricctl audit"
fabricctl audit | awk -v pods="$NAMESPACE/" 'NR == 1 || index($0, pods)'
