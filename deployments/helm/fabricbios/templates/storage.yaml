apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: nvmeof.fabricbios.io
spec:
  # The lease, not a VolumeAttachment, keeps a volume to one node.
  attachRequired: false
  # A lease names the pods that it serves.
  podInfoOnMount: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
{{- with .Values.storageClass }}
{{- if .name }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .name | quote }}
provisioner: nvmeof.fabricbios.io
reclaimPolicy: {{ .reclaimPolicy }}
parameters:
  {{- range $key, $value := .parameters }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
