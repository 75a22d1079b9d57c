VERSION ?= 0.1.0
IMAGE   ?= fabricbios:$(VERSION)
BIN     ?= $(CURDIR)/bin

SCHEDULES ?= 100000
FUZZTIME  ?= 1m
SOAK      ?= 30m

# One set of flags for the build, the lint and the lab, so that they share Go's cache.
export GOFLAGS := $(GOFLAGS) -trimpath
# go-nvml binds functions that its header deprecates.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

# The lab needs root, and root needs the caller's Go.
LAB := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=FABRICBIOS_LAB_DIR,FABRICBIOS_KUBERNETES_DIR env "PATH=$(PATH)" GOFLAGS=-buildvcs=false) e2e/lab/lab.sh
BUILD := go build -ldflags '-s -w -X fabricbios.io/fabricbios/internal/version.version=$(VERSION)' -o '$(BIN)/'
E2E := go test -tags e2e -count=1 -v ./e2e

.PHONY: help build gpu-check dist manifest image test simulate fuzz lint try demo e2e e2e-full e2e-faults soak bench bench-lab lab-up lab-redeploy lab-down

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

# The CNI plugin runs on the host, whatever its libc, so it is linked statically.
build: ## Build the image's binaries into bin/
	$(BUILD) $(filter-out %-cni %-gpu-check,$(wildcard ./cmd/*))
	CGO_ENABLED=0 $(BUILD) ./cmd/fabricbios-cni

gpu-check: ## Build bin/fabricbios-gpu-check, to copy to a machine with an NVIDIA GPU
	$(BUILD) ./cmd/fabricbios-gpu-check

dist: ## Pack the binaries, the chart and the systemd unit into dist/, with checksums
	@scripts/dist.sh '$(VERSION)' '$(CURDIR)/dist'

manifest: ## Render the chart into deployments/fabricbios.yaml; needs Helm 4
	rendered=$$(scripts/manifest.sh) && printf '%s\n' "$$rendered" >deployments/fabricbios.yaml

image: ## Build the container image
	docker build --build-arg VERSION=$(VERSION) -t $(IMAGE) .

test: ## Run the tests that need no lab, with the race detector
	@scripts/test.sh

simulate: ## Run SCHEDULES schedules of the lease core's simulation
	go test ./pkg/keeper -count=1 -timeout 0 -run 'TestSimulation' -schedules $(SCHEDULES)

fuzz: ## Run each fuzzer for FUZZTIME
	@scripts/fuzz.sh $(FUZZTIME)

lint: ## Vet and lint all Go code and scripts
	@scripts/lint.sh

try: build ## Lease and revoke a macvlan in throwaway namespaces (seconds)
	@scripts/try.sh '$(BIN)'

demo: ## Lease and revoke a volume, a VF and RDMA memory on a two-node cluster
	@$(LAB) with scripts/demo.sh

e2e: ## Run the lab tests that CI runs
	@$(LAB) with $(E2E) -short -timeout 2h

e2e-full: ## Run every lab test
	@$(LAB) with $(E2E) -timeout 4h

e2e-faults: ## Run every fault against every transport, in the lab
	@$(LAB) with $(E2E) -timeout 2h -run 'TestFaults|TestWatchdog'

soak: ## Churn leases in the lab for SOAK, and kill the daemons at random
	@$(LAB) with $(E2E) -timeout 0 -run TestSoak -soak $(SOAK)

bench: build ## Measure the lease core and the CNI plugin, and write docs/evidence.md; BENCHFLAGS=-help says more
	@$(LAB) build
	@scripts/bench.sh '$(BIN)' $(BENCHFLAGS)

bench-lab: ## Measure each transport in the lab beside the same by hand, and write docs/evidence.md
	go build -ldflags '-s -w' -o '$(BIN)/' ./e2e/bench
	@$(LAB) with '$(BIN)/bench' -docs docs $(BENCHFLAGS) lab

lab-up: ## Boot the lab, deploy this checkout, and leave it running
	@$(LAB) up

lab-redeploy: lab-up ## Deploy this checkout to the running lab, with no reboot

lab-down: ## Stop the lab
	@$(LAB) down
