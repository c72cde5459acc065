{{- if (.Values.prometheus.dashboard).enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpu-dra.fullname" . }}-dashboard
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- merge (include "gpu-dra.labels" . | fromYaml) (.Values.prometheus.dashboard.labels | default (dict "grafana_dashboard" "1")) | toYaml | nindent 4 }}
data:
  gpu-dra.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
