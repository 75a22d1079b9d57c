apiVersion: v1
kind: Service
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    {{- include "fabricbios.labels" "controller" | nindent 4 }}
  # Enrolment must not wait for csi-provisioner.
  publishNotReadyAddresses: true
  ports:
    - {name: control, port: 7412, targetPort: control, protocol: UDP}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fabricbios-controller
  namespace: {{ .Release.Namespace }}
spec:
  # Each provider announces itself to one replica, so there is only one.
  replicas: 1
  strategy: {type: Recreate}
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
            - --log-level={{ .Values.logLevel }}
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
        - name: csi-provisioner
          image: {{ .Values.provisionerImage | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [/csi-provisioner]
          args: [--csi-address=/csi/csi.sock, --timeout=60s, --retry-interval-max=30s, --default-fstype=ext4]
          securityContext: *confined
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: csi, mountPath: /csi}
      volumes:
        - {name: config, configMap: {name: fabricbios-config}}
        - {name: state, emptyDir: {medium: Memory}}
        - {name: csi, emptyDir: {}}
