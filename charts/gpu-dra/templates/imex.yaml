{{- if include "gpu-dra.ownImex" . }}
{{- $metadata := dict "name" (printf "%s-imex" (include "gpu-dra.fullname" .)) "namespace" (include "gpu-dra.namespace" .) "labels" (include "gpu-dra.labels" . | fromYaml) }}
{{- $selector := dict "matchLabels" (include "gpu-dra.imexSelector" . | fromYaml) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  # A restart of nvidia-imex ends the node's multi-node jobs. So the plugin replaces this pod, when the node has none.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      # Enforcement exempts the pods that have the plugin's name and instance.
      labels: {{- merge (deepCopy $selector.matchLabels) $metadata.labels | toYaml | nindent 8 }}
      annotations:
        checksum/imex-pod: {{ include "gpu-dra.imexChecksum" . | quote }}
    spec: {{- include "gpu-dra.imexPod" . | nindent 6 }}
{{- if ne (toString (.Values.imex.networkPolicy).enabled) "false" }}
{{- $ports := list (dict "protocol" "TCP" "port" 50000) (dict "protocol" "TCP" "port" 50005) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  podSelector: {{ toJson $selector }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {{ toJson $selector }}}]
      ports: {{ toJson $ports }}
  egress:
    - to: [{podSelector: {{ toJson $selector }}}]
      ports: {{ toJson $ports }}
{{- end }}
{{- end }}
