{{- /* The PodMonitor's token. Prometheus's own could do far more, and a PodMonitor can name only a Secret. */}}
{{- if and .Values.prometheus.podMonitor.enabled (include "gpu-dra.metricsTlsPort" .) }}
{{- $name := printf "%s-metrics-reader" (include "gpu-dra.fullname" .) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
{{- include "gpu-dra.role" (list . (dict "kind" "ClusterRole" "name" $name "account" $name "rules" (list (list "" "nodes/metrics" "get")))) }}
{{- end }}
