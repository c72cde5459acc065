{{- if .Values.prometheus.podMonitor.enabled }}
{{- $hasTls := include "gpu-dra.metricsTlsPort" . }}
{{- $reader := printf "%s-metrics-reader" (include "gpu-dra.fullname" .) -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpu-dra.fullname" . }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- merge (include "gpu-dra.labels" . | fromYaml) .Values.prometheus.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.pluginSelector" . | nindent 6 }}
  podMetricsEndpoints:
    {{- if include "gpu-dra.domainPlugin" . }}
    - port: domain-metrics
      path: {{ quote .Values.kubeletPlugin.metrics.metricsPath }}
      interval: {{ .Values.prometheus.podMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    {{- end }}
    - port: {{ $hasTls | empty | ternary "metrics" "metrics-tls" }}
      {{- if $hasTls }}
      scheme: https
      authorization:
        credentials: {name: {{ $reader }}, key: token}
      tlsConfig:
        {{- with .Values.kubeletPlugin.metrics.tlsSecret }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        serverName: {{ include "gpu-dra.fullname" $ }}-metrics
        {{- else }}
        # Each plugin makes its own certificate. The token can read nothing but metrics.
        insecureSkipVerify: true
        {{- end }}
      {{- end }}
      path: {{ quote .Values.kubeletPlugin.metrics.metricsPath }}
      interval: {{ .Values.prometheus.podMonitor.interval }}
      # A metric's namespace and pod are a device's holder's, and must not become the plugin's.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- if include "gpu-dra.controllerMetrics" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpu-dra.fullname" . }}-controller
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- merge (include "gpu-dra.labels" . | fromYaml) .Values.prometheus.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{ include "gpu-dra.controllerSelector" . | fromYaml | toJson }}
  podMetricsEndpoints:
    - port: metrics
      path: {{ (.Values.controller.metrics).metricsPath | default "/metrics" | quote }}
      interval: {{ .Values.prometheus.podMonitor.interval }}
{{- end }}
{{- end }}
