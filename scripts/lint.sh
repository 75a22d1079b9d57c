#!/bin/bash
# Vets and lints everything, tests and lab code included.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$REPO"

need shellcheck:shellcheck
step "shellcheck"
shellcheck --external-sources .ci/run scripts/*.sh e2e/*/*.sh e2e/nvidia/nvidia-smi e2e/lab/guest/{lab-*,initrd-init}

step "go mod tidy, go vet"
go mod tidy -diff
go vet -tags e2e,lab ./...

step "golangci-lint (built from source, the first time)"
go tool -modfile=scripts/lint/go.mod golangci-lint run
