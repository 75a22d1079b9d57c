#!/bin/bash
# Runs e2e/bench in namespaces of its own, with the etcd of the lab's tree.
#
# usage: bench.sh BIN_DIR [FLAG...]
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
bin=$1 tree=${FABRICBIOS_LAB_DIR:-/var/cache/fabricbios-lab}/tree
cd "$REPO"

need ip:iproute2 unshare:util-linux
go build -o "$bin/" ./e2e/bench/... github.com/containernetworking/plugins/plugins/ipam/host-local
# Static and stripped, as its releases and our plugin are.
CGO_ENABLED=0 go build -ldflags '-s -w' -o "$bin/" github.com/containernetworking/plugins/plugins/main/macvlan

lib=$tree/usr/lib/x86_64-linux-gnu
isolate=(unshare --net --mount --pid --fork --mount-proc --kill-child)
((EUID == 0)) || isolate+=(--user --map-root-user)
# shellcheck disable=SC2016 # The inner shell expands it.
exec "${isolate[@]}" sh -ec 'mount -t tmpfs none /run; ip link set lo up; "$@"' sh \
  "$bin/bench" -bin "$bin" -work /var/tmp -docs docs -etcd "$lib/ld-linux-x86-64.so.2 --library-path $lib $tree/usr/bin/etcd" "${@:2}"
