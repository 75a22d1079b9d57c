{{- $probes := (.Values.probes).controllerPort | default 7417 }}
{{- $replicas := dig "replicas" 2 .Values.controller | int -}}
apiVersion: v1
kind: Service
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "fabricbios.labels" "controller" | nindent 4 }}
  # A lone replica need not wait for its sidecars. Of several, one on a dead node must drop out.
  publishNotReadyAddresses: {{ eq $replicas 1 }}
  ports:
    - {name: control, port: 7412, targetPort: control, protocol: UDP}
  {{- with .Values.controller.service }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ $replicas }}
  # The host port keeps replicas on different nodes, and there may be none to spare.
  {{- if gt $replicas 1 }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "fabricbios.labels" "controller" | nindent 6 }}
  template:
    metadata:
      {{- include "fabricbios.podMetadata" (list . "controller" .Values.classes) | nindent 6 }}
    spec:
      serviceAccountName: fabricbios-controller
      hostNetwork: true
      priorityClassName: system-cluster-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: controller
          {{- include "fabricbios.image" . | nindent 10 }}
          command: [fabricbios-controller]
          args:
            - --listen=:{{ .Values.controller.port }}
            - --namespace={{ .Release.Namespace }}
            - --classes=/etc/fabricbios/config/classes.yaml
            - {{ printf "--failover-delay=%v" (.Values.controller.failoverDelay | default "6s") | quote }}
            - --replica=$(POD_NAME)
            - --health-listen=127.0.0.1:{{ $probes }}
            - --log-level={{ .Values.logLevel }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- include "fabricbios.probes" $probes | nindent 10 }}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          ports:
            - {name: control, containerPort: {{ .Values.controller.port }}, protocol: UDP}
          volumeMounts:
            - {name: config, mountPath: /etc/fabricbios/config, readOnly: true}
            - {name: state, mountPath: /run/fabricbios-controller}
            - {name: csi, mountPath: /csi}
        {{- if include "fabricbios.csi" . }}
        - {{ include "fabricbios.sidecar" (list . "csi-provisioner" .Values.provisionerImage) | indent 10 | trim }}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election={{ gt $replicas 1 }}
            - --timeout=60s
            - --retry-interval-max=30s
            - --default-fstype=ext4
            {{- if .Values.storageCapacity }}
            - --enable-capacity
            - --capacity-ownerref-level=2
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- end }}
        {{- if .Values.resizerImage }}
        - {{ include "fabricbios.sidecar" (list . "csi-resizer" .Values.resizerImage) | indent 10 | trim }}
          args: [--csi-address=/csi/csi.sock, "--leader-election={{ gt $replicas 1 }}", --timeout=60s, --retry-interval-max=30s, --handle-volume-inuse-error=false]
        {{- end }}
        {{- if include "fabricbios.snapshots" . }}
        - {{ include "fabricbios.sidecar" (list . "csi-snapshotter" .Values.snapshotterImage) | indent 10 | trim }}
          args: [--csi-address=/csi/csi.sock, "--leader-election={{ gt $replicas 1 }}", --timeout=60s, --retry-interval-max=30s]
        {{- end }}
        {{- end }}
      volumes:
        - {name: config, configMap: {name: fabricbios-config}}
        - {name: state, emptyDir: {medium: Memory}}
        - {name: csi, emptyDir: {}}
