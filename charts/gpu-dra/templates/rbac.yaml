{{- $name := printf "%s-kubelet-plugin" (include "gpu-dra.fullname" .) }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gpu-dra.pluginAccount" . | quote }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    {{- /* Before repartitioning a GPU, the plugin looks for claims that are allocated to it. */}}
    verbs: [get{{ if eq .Values.mig.mode "apply" }}, list{{ end }}]
  # To write each prepared device's UUID. Kubernetes 1.36 and later ask for the second rule too.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [update]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.nvidia.com]
    verbs: ["associated-node:update"]
  # For its own node's UID and annotations, its clique label, the labels that pause DCGM, and its reports to the controller.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch{{ if or .Values.imex.enabled .Values.admissionPolicy.enabled (include "gpu-dra.repairs" .) (include "gpu-dra.domainPlugin" .) (include "gpu-dra.labelsCliques" .) }}, patch{{ end }}]
  {{- if include "gpu-dra.enforcement" . }}
  # To tell whose a cgroup is. The plugin asks only for its own node's.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- end }}
  {{- if .Values.admissionPolicy.enabled }}
  # To say that a GPU needs a reboot or a replacement, and to remove a departed device plugin's nvidia.com/gpu.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  {{- if include "gpu-dra.metricsTlsPort" . }}
  # To tell who may read the tenants' names in the metrics.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- end }}
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpu-dra.pluginAccount" . | quote }}
    namespace: {{ include "gpu-dra.namespace" . | quote }}
{{- $own := dict "kind" "Role" "account" (include "gpu-dra.pluginAccount" .) }}
{{- if include "gpu-dra.replacesMpsPods" . }}
{{- include "gpu-dra.role" (list . (merge (dict "name" (printf "%s-mps" $name) "namespace" (include "gpu-dra.namespace" .) "rules" (list
  (list "apps" "daemonsets" "get" (printf "%s-mps" (include "gpu-dra.fullname" .)))
  (list "" "pods" "list, patch, delete"))) $own)) }}
{{- end }}
{{- if include "gpu-dra.domainPlugin" . }}
{{- $rules := list (list "" "configmaps" "list, watch") }}
{{- if include "gpu-dra.replacesImexPods" . }}
{{- $rules = concat $rules (list (list "apps" "daemonsets" "get" (printf "%s-imex" (include "gpu-dra.fullname" .))) (list "" "pods" "list, patch, delete")) }}
{{- end }}
{{- include "gpu-dra.role" (list . (merge (dict "name" (printf "%s-imex" $name) "namespace" (include "gpu-dra.namespace" .) "rules" $rules) $own)) }}
{{- end }}
{{- range include "gpu-dra.goDriverNamespaces" . | splitList "," | compact }}
{{- include "gpu-dra.role" (list $ (merge (dict "name" (printf "%s-takeover" $name) "namespace" . "rules" (list
  (list "apps" "deployments" "list, delete"))) $own)) }}
{{- end }}
{{- if include "gpu-dra.openShift" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-privileged
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:privileged
subjects:
  - kind: ServiceAccount
    name: {{ include "gpu-dra.pluginAccount" . | quote }}
    namespace: {{ include "gpu-dra.namespace" . | quote }}
{{- end }}
