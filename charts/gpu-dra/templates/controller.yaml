{{- $evicts := eq (include "gpu-dra.repairs" .) "evict" }}
{{- $servesDomains := include "gpu-dra.domains" . | empty | not }}
{{- $publishesUsage := (.Values.tenantStatus).enabled }}
{{- if or .Values.imex.enabled $evicts $servesDomains $publishesUsage }}
{{- $domains := include "gpu-dra.domainValues" . | fromYaml }}
{{- $metrics := include "gpu-dra.controllerMetrics" . }}
{{- $name := printf "%s-controller" (include "gpu-dra.fullname" .) }}
{{- $namespace := include "gpu-dra.namespace" . }}
{{- $controller := .Values.controller }}
{{- $elects := or $controller.leaderElection.enabled (gt (int $controller.replicas) 1) }}
{{- $selector := include "gpu-dra.controllerSelector" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  {{- with $controller.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  strategy:
    type: {{ $elects | ternary "RollingUpdate" "Recreate" }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "gpu-dra.labels" . | fromYaml) $selector ($controller.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $controller.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "gpu-dra.podSettings" (list . (merge (include "gpu-dra.controllerTolerations" . | fromYaml) $controller)) | trim | nindent 6 }}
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
              "IMEX_POOLS" (toString .Values.imex.enabled)
              "COMPUTE_DOMAINS" $servesDomains
              "NAMESPACE" $namespace
              "IMEX_MODE" (include "gpu-dra.ownImex" . | empty | ternary "" "driverManaged")
              "MAX_NODES_PER_IMEX_DOMAIN" .Values.imex.maxNodesPerClique
              "DOMAIN_CHANNELS" $domains.channels
              "MAX_CHANNELS_PER_NAMESPACE" $domains.maxChannelsPerNamespace
              "CHANNEL_QUARANTINE_TIME" $domains.channelQuarantineSeconds
              "ALL_CHANNELS_NAMESPACES" (join "," $domains.allChannelsNamespaces)
              "HTTP_ENDPOINT" $metrics
              "METRICS_PATH" ($controller.metrics).metricsPath
              "PUBLISH_USAGE" $publishesUsage
              "EVICT_PODS" $evicts
              "MAX_FAULTY_NODES" (.Values.repair).maxFaultyNodes
              "LOG_VERBOSITY" .Values.logVerbosity) | trim | nindent 12 }}
          {{- with $metrics }}
          ports:
            - {name: metrics, containerPort: {{ splitList ":" . | last }}}
          {{- end }}
          {{- include "gpu-dra.unprivileged" . | nindent 10 }}
          {{- include "gpu-dra.resources" (list ($controller.resources | default (($controller.containers).computeDomain).resources) "10m" "64Mi") | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
{{- $rules := list (list "" "nodes" "list, watch") }}
{{- if .Values.imex.enabled }}
{{- $rules = concat $rules (list
  (list "resource.k8s.io" "resourceslices" "list, watch, create, update, delete")
  (list "resource.k8s.io" "resourceclaims" "list, watch")) }}
{{- end }}
{{- if include "gpu-dra.domainPlugin" . }}
---
# The controller fills this in once no other driver serves ComputeDomains.
apiVersion: v1
kind: ConfigMap
metadata:
  name: imex-serving
  namespace: {{ quote $namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
{{- /* The Deployments show whether the Go driver's controller still runs. */}}
{{- $rules = concat $rules (list (list "resource.k8s.io" "resourceclaims" "list, watch") (list "apps" "deployments" "list, watch")) }}
{{- include "gpu-dra.role" (list . (dict "kind" "Role" "name" (printf "%s-imex" $name) "namespace" $namespace "account" $name "rules" (list
  (list "" "configmaps" "get, list, watch, create, update, delete")
  (list "" "pods" "list, watch")))) }}
{{- end }}
{{- if $servesDomains }}
{{- $rules = concat $rules (list
  (list "resource.nvidia.com" "computedomains" "list, watch, patch")
  (list "resource.nvidia.com" "computedomains/status" "patch")
  (list "resource.k8s.io" "resourceclaimtemplates" "list, watch, create, patch, delete")
  (list "resource.k8s.io" "deviceclasses" "list, watch, create")
  (list "resource.k8s.io" "resourceslices" "list")
  (list "apps" "daemonsets" (.Values.admissionPolicy.enabled | ternary "list, watch, patch, delete" "list, watch"))
  (list "events.k8s.io" "events" "create, patch")) }}
{{- end }}
{{- if $publishesUsage }}
{{- $rules = append $rules (list "resource.k8s.io" "resourceclaims" "list, watch") }}
{{- include "gpu-dra.role" (list . (dict "kind" "Role" "name" (printf "%s-usage" $name) "namespace" $namespace "account" $name "rules" (list
  (list "" "configmaps" "patch" "gpu-dra-usage")))) }}
{{- end }}
{{- if $evicts }}
{{- $rules = concat $rules (list (list "" "pods" "get") (list "" "pods/eviction" "create") (list "events.k8s.io" "events" "create, patch")) }}
{{- end }}
{{- include "gpu-dra.role" (list . (dict "kind" "ClusterRole" "name" $name "account" $name "rules" (uniq $rules))) }}
{{- if $elects }}
{{- include "gpu-dra.role" (list . (dict "kind" "Role" "name" $name "namespace" $namespace "account" $name "rules" (list
  (list "coordination.k8s.io" "leases" "create")
  (list "coordination.k8s.io" "leases" "get, patch" $name)))) }}
{{- end }}
{{- end }}
