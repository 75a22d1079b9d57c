apiVersion: v1
kind: ConfigMap
metadata:
  name: fabricbios-config
  namespace: {{ .Release.Namespace }}
data:
  provider.yaml: |
    {{- toYaml .Values.provider.config | nindent 4 }}
  classes.yaml: |
    {{- toYaml .Values.classes | nindent 4 }}
