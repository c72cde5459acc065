{{- if (.Values.tenantStatus).enabled }}
{{- $name := printf "%s-tenant" (include "gpu-dra.fullname" .) }}
{{- $metadata := dict "name" $name "labels" (include "gpu-dra.labels" . | fromYaml) -}}
# The controller lists the allocated devices here, without their holders.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-dra-usage
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices], verbs: [list]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpu-dra-usage], verbs: [get]}
{{- /* An upgrade with --reuse-values lacks the default. */}}
{{- with dig "groups" (list "system:authenticated") .Values.tenantStatus }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
---
# Kubernetes 1.34's own roles leave claims out. This lets whoever may view a namespace see its claims.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels: {{- merge (dict "rbac.authorization.k8s.io/aggregate-to-view" "true") $metadata.labels | toYaml | nindent 4 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  - {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [get, list, watch]}
{{- end }}
