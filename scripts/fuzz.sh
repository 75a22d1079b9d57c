#!/bin/bash
# Runs each fuzzer in turn.
#
# usage: fuzz.sh TIME
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$REPO"

while IFS=: read -r file name; do
  step "$name"
  go test "./${file%/*}" -run '^$' -fuzz "^$name$" -fuzztime "$1" | tail -n 12
done < <(grep -roP --include '*_test.go' '^func \KFuzz\w+' cmd internal pkg plugins)
