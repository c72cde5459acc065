{{- $selectors := dict }}
{{- if (.Values.kubeletPlugin.networkPolicy).enabled }}
{{- $_ := set $selectors "kubelet-plugin" (include "gpu-dra.pluginSelector" . | fromYaml) }}
{{- end }}
{{- if (.Values.controller.networkPolicy).enabled }}
{{- $_ := set $selectors "controller" (include "gpu-dra.controllerSelector" . | fromYaml) }}
{{- end }}
{{- range $component, $selector := $selectors }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gpu-dra.fullname" $ }}-{{ $component }}
  namespace: {{ include "gpu-dra.namespace" $ | quote }}
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ toJson $selector }}
  policyTypes: [Egress]
  # No selector can name the API server, so the policy goes by its usual ports.
  egress:
    - ports: [{protocol: TCP, port: 443}, {protocol: TCP, port: 6443}]
{{- end }}
