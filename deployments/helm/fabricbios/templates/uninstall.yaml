# Without a provider nothing would end a pod's access, so the leases go first.
apiVersion: batch/v1
kind: Job
metadata:
  name: fabricbios-drain
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "fabricbios.labels" "drain" | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: fabricbios-controller
      hostNetwork: true
      enableServiceLinks: true
      priorityClassName: system-cluster-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: drain
          {{- include "fabricbios.image" . | nindent 10 }}
          command: [fabricbios-controller, drain]
          args:
            - --namespace={{ .Release.Namespace }}
            - --controller=[$(FABRICBIOS_CONTROLLER_SERVICE_HOST)]:$(FABRICBIOS_CONTROLLER_SERVICE_PORT)
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 32Mi}
