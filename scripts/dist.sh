#!/bin/bash
# Packs the binaries, the chart, the systemd unit and the manual, and tries the result.
#
# usage: dist.sh VERSION DIRECTORY
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
version=$1 out=$2
[[ $version =~ ^[0-9A-Za-z][0-9A-Za-z.+-]*$ ]] || die "VERSION is '$version'; want one such as 0.1.0"
name=fabricbios-$version-linux-$(go env GOARCH)

work=$(mktemp -d)
remove_work() { rm -rf "$work"; }
on_exit remove_work

step "Building $name"
make -s -C "$REPO" build gpu-check VERSION="$version" BIN="$work/$name/bin"
rm "$work/$name/bin/fabricbios-rdma-example" # It runs only in a pod.
ln -s fabricctl "$work/$name/bin/kubectl-fabricbios"
cp -r "$REPO"/{README.md,docs,deployments} "$work/$name/"
mkdir -p "$out"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
(cd "$out" && sha256sum -- *.tar.gz >SHA256SUMS)

step "Trying the archive"
rm -r "${work:?}/$name"
tar -C "$work" -xzf "$out/$name.tar.gz"
cd /
for program in "$work/$name"/bin/*; do
  said=$("$program" --version 2>&1)
  [[ $said == *"$version"* ]] || die "${program##*/} --version says '$said'"
done
echo "$out/$name.tar.gz"
