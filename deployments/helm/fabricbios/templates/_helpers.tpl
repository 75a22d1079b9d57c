{{/* The labels that select one component. Takes its name. */}}
{{- define "fabricbios.labels" -}}
app.kubernetes.io/name: fabricbios
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* A pod's metadata. Takes the root, the component, and the config whose change restarts it. */}}
{{- define "fabricbios.podMetadata" -}}
{{- $root := index . 0 -}}
labels:
  {{- include "fabricbios.labels" (index . 1) | nindent 2 }}
annotations:
  kubectl.kubernetes.io/default-container: {{ index . 1 }}
  checksum/config: {{ index . 2 | toYaml | sha256sum }}
  {{- with $root.Values.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "fabricbios.image" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* What the pods of both node daemons have. They need no DNS and no pod network. */}}
{{- define "fabricbios.nodePod" -}}
hostNetwork: true
# A pod's network namespace may be known only through a process inside it.
hostPID: true
priorityClassName: system-node-critical
# The controller's address comes from its Service's variables.
enableServiceLinks: true
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* Loads what modules the kernel has. A daemon reports the rest as unavailable. */}}
{{- define "fabricbios.loadModules" -}}
- name: load-modules
  {{- include "fabricbios.image" (index . 0) | nindent 2 }}
  command: [sh, -c, "modprobe -a {{ index . 1 }} || true"]
  securityContext: {privileged: true}
  volumeMounts:
    - {name: modules, mountPath: /lib/modules, readOnly: true}
{{- end }}

{{- define "fabricbios.nodeArgs" -}}
- --node-name=$(NODE_NAME)
- --node-ip=$(NODE_IP)
- --controller=[$(FABRICBIOS_CONTROLLER_SERVICE_HOST)]:$(FABRICBIOS_CONTROLLER_SERVICE_PORT)
- --log-level={{ .Values.logLevel }}
{{- end }}

{{- define "fabricbios.nodeContainer" -}}
{{ include "fabricbios.image" . }}
securityContext: {privileged: true}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  requests: {cpu: 10m, memory: 64Mi}
env:
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
{{- end }}

{{- define "fabricbios.nodeMounts" -}}
- {name: config, mountPath: /etc/fabricbios/config, readOnly: true}
- {name: ca, mountPath: /etc/fabricbios/ca, readOnly: true}
- {name: token, mountPath: /etc/fabricbios/token, readOnly: true}
- {name: dev, mountPath: /dev}
- {name: sys, mountPath: /sys, mountPropagation: HostToContainer}
- {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
{{- end }}

{{- define "fabricbios.nodeVolumes" -}}
- {name: config, configMap: {name: fabricbios-config}}
# The controller makes this ConfigMap, and the pod waits for it.
- {name: ca, configMap: {name: fabricbios-ca}}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token, audience: fabricbios, expirationSeconds: 3600}
- {name: dev, hostPath: {path: /dev}}
- {name: sys, hostPath: {path: /sys}}
- {name: modules, hostPath: {path: /lib/modules}}
- {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
{{- end }}

{{/* The integrations that are on, with commas between. The values of an earlier release may lack the key. */}}
{{- define "fabricbios.integrations" -}}
{{- $on := list }}
{{- range list "csi" "cni" "device" }}
{{- if dig "integrations" . true $.Values.AsMap }}{{ $on = append $on . }}{{ end }}
{{- end }}
{{- join "," $on }}
{{- end }}

{{/* Empty unless the CSI driver is on. */}}
{{- define "fabricbios.csi" -}}
{{- if include "fabricbios.integrations" . | contains "csi" }}on{{ end }}
{{- end }}

{{- define "fabricbios.providerUpdate" -}}
{{- $regions := false }}
{{- range .Values.classes.rdma }}
{{- if ne (.memory | default "" | trim | lower) "none" }}{{ $regions = true }}{{ end }}
{{- end }}
{{- .Values.provider.updateStrategy | default (and $regions (include "fabricbios.integrations" . | contains "device") | ternary "OnDelete" "RollingUpdate") }}
{{- end }}

{{/* Takes the port. A daemon that has been stuck for five minutes is restarted, within the default TTL. */}}
{{- define "fabricbios.probes" -}}
readinessProbe:
  httpGet: {host: 127.0.0.1, port: {{ . }}, path: /readyz}
  timeoutSeconds: 10
livenessProbe:
  httpGet: {host: 127.0.0.1, port: {{ . }}, path: /livez}
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: 10
{{- end }}

{{/* Empty unless the snapshotter runs. */}}
{{- define "fabricbios.snapshots" -}}
{{- if and (include "fabricbios.csi" .) (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1") }}{{ .Values.snapshotterImage }}{{ end }}
{{- end }}

{{/* What each CSI sidecar has. Takes the root, the name and the image. */}}
{{- define "fabricbios.sidecar" -}}
name: {{ index . 1 }}
image: {{ index . 2 | quote }}
imagePullPolicy: {{ (index . 0).Values.imagePullPolicy }}
command: [/{{ index . 1 }}]
securityContext: *confined
resources:
  requests: {cpu: 10m, memory: 32Mi}
volumeMounts:
  - {name: csi, mountPath: /csi}
{{- end }}
