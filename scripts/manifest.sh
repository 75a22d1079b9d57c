#!/bin/bash
# Prints the chart with its default values, for kubectl apply.
set -euo pipefail
cd "$(dirname "$0")/.."
cat <<YAML
# Rendered from the Helm chart by make manifest.
apiVersion: v1
kind: Namespace
metadata:
  name: fabricbios
  labels: {pod-security.kubernetes.io/enforce: privileged}
YAML
helm template fabricbios deployments/helm/fabricbios --namespace fabricbios --no-hooks
