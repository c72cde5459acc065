{{- if .Values.imex.enabled }}
{{- $name := printf "%s-controller" (include "gpu-dra.fullname" .) }}
{{- $namespace := include "gpu-dra.namespace" . }}
{{- $controller := .Values.controller }}
{{- $elects := or $controller.leaderElection.enabled (gt (int $controller.replicas) 1) }}
{{- $selector := dict (printf "%s-component" (include "gpu-dra.name" .)) "controller" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  strategy:
    type: {{ $elects | ternary "RollingUpdate" "Recreate" }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "gpu-dra.labels" . | fromYaml) $selector | toYaml | nindent 8 }}
      {{- with $controller.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "gpu-dra.podSettings" (list . $controller) | trim | nindent 6 }}
      containers:
        - name: controller
          image: {{ include "gpu-dra.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [controller]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- include "gpu-dra.env" (dict
              "LEADER_ELECTION_ENABLED" $elects
              "LEADER_ELECTION_LEASE_LOCK_NAME" $name
              "LEADER_ELECTION_LEASE_LOCK_NAMESPACE" $namespace
              "POOL_LINGER_TIME" $controller.poolLingerSeconds
              "LOG_VERBOSITY" .Values.logVerbosity) | trim | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            {{- if not (include "gpu-dra.openShift" .) }}
            runAsUser: 65532
            {{- end }}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          {{- include "gpu-dra.resources" (list $controller.resources "10m" "64Mi") | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
{{- $rules := dict "ClusterRole" (list
  (dict "apiGroups" (list "resource.k8s.io") "resources" (list "resourceslices") "verbs" (list "list" "watch" "create" "update" "delete"))
  (dict "apiGroups" (list "resource.k8s.io") "resources" (list "resourceclaims") "verbs" (list "list" "watch"))
  (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "list" "watch"))) }}
{{- if $elects }}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- $_ := set $rules "Role" (list
  (merge (dict "verbs" (list "create")) $leases)
  (merge (dict "verbs" (list "get" "patch") "resourceNames" (list $name)) $leases)) }}
{{- end }}
{{- range $kind, $list := $rules }}
{{- $metadata := dict "name" $name "labels" (include "gpu-dra.labels" $ | fromYaml) }}
{{- if eq $kind "Role" }}
{{- $_ := set $metadata "namespace" $namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml $list | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
{{- end }}
{{- end }}
