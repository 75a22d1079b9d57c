#!/bin/bash
# Runs the tests that need no lab, and says which of them this machine had to skip.
# With FABRICBIOS_NO_SKIP set, a test that cannot run fails instead.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$REPO"

need gcc:gcc
# Without root, the tests that lack these are skipped rather than asking for a password.
((EUID != 0)) || need /usr/include/infiniband/verbs.h:libibverbs-dev mkfs.ext4:e2fsprogs

log=$(mktemp)
remove_log() { rm -f "$log"; }
on_exit remove_log

step "go test -race"
if ! go test -race -count=1 -timeout 30m -v ./... | tee "$log" | grep --line-buffered -E '^(ok|FAIL)\s'; then
  grep -vE '^(=== |\s*--- PASS|PASS$|\?)' "$log"
  exit 1
fi
# A skipped test logs its reason on the line before.
grep -B1 -E '^\s*--- SKIP' "$log" || echo "No test was skipped."
