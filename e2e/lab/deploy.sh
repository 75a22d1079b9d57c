# shellcheck shell=bash
# Installs the chart, with the images that build_images made.

deploy() {
  local name
  for name in "${IMAGES[@]}"; do load_image "$name"; done
  step "Installing the chart"
  helm upgrade --install fabricbios "$REPO/deployments/helm/fabricbios" --namespace fabricbios --create-namespace \
    --values "$HERE/manifests/values.yaml" --set-string "podAnnotations.image=$(cut -c1-16 "$LAB/run/fabricbios.loaded")" \
    --hide-notes --wait --timeout 8m >/dev/null
  kubectl apply -f "$HERE/manifests/classes.yaml" >/dev/null
  await 180 "both providers to announce themselves" providers_announced
}

providers_announced() {
  local node resources
  resources=$("$0" fabricctl resource list) || return
  for node in "${NODES[@]}"; do grep -q "^$node " <<<"$resources" || return; done
}
