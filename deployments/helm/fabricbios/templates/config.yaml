{{- /* A directory that only some nodes have cannot be mounted in every pod, so it is reached through the host's root. */}}
{{- $provider := deepCopy .Values.provider.config }}
{{- range $provider.pools }}
{{- if and .providers (isAbs (.directory | default "")) }}
{{- $_ := set . "directory" (print "/proc/1/root" .directory) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: fabricbios-config
  namespace: {{ .Release.Namespace }}
data:
  provider.yaml: |
    {{- toYaml $provider | nindent 4 }}
  classes.yaml: |
    {{- toYaml .Values.classes | nindent 4 }}
