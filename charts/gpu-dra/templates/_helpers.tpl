{{- define "gpu-dra.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 48 | trimSuffix "-" }}
{{- end }}

{{/* Short enough for a suffix such as -kubelet-plugin. */}}
{{- define "gpu-dra.fullname" -}}
{{- $name := include "gpu-dra.name" . }}
{{- $combined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $combined | trunc 48 | trimSuffix "-" }}
{{- end }}

{{- define "gpu-dra.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{- define "gpu-dra.pluginAccount" -}}
{{- $own := printf "%s-kubelet-plugin" (include "gpu-dra.fullname" .) }}
{{- .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary $own "default") }}
{{- end }}

{{- define "gpu-dra.labels" -}}
app.kubernetes.io/name: {{ include "gpu-dra.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{- define "gpu-dra.pluginSelector" -}}
{{- $own := dict (printf "%s-component" (include "gpu-dra.name" .)) "kubelet-plugin" }}
{{- .Values.selectorLabelsOverride | default $own | toYaml }}
{{- end }}

{{- define "gpu-dra.mpsSelector" -}}
{{ dict (printf "%s-component" (include "gpu-dra.name" .)) "mps" | toYaml }}
{{- end }}

{{- define "gpu-dra.controllerSelector" -}}
{{ dict (printf "%s-component" (include "gpu-dra.name" .)) "controller" | toYaml }}
{{- end }}

{{/* The user's tolerations, and a shorter stay on a lost node than Kubernetes' 300 s, unless the user has chosen one. */}}
{{- define "gpu-dra.controllerTolerations" -}}
{{- $own := .Values.controller.tolerations | default list }}
{{- $all := $own }}
{{- range $key := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $isChosen := false }}
{{- range $own }}
{{- $isForAll := and (not .key) (eq (.effect | default "NoExecute") "NoExecute") }}
{{- $isChosen = or $isChosen $isForAll (eq (.key | default "") $key) }}
{{- end }}
{{- if not $isChosen }}
{{- $all = append $all (dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 60) }}
{{- end }}
{{- end }}
{{- dict "tolerations" $all | toYaml }}
{{- end }}

{{- define "gpu-dra.image" -}}
{{ .Values.image.repository }}:{{ include "gpu-dra.tag" . }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "gpu-dra.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Kubernetes expands $(NAME) in a variable's value, and $$ to $. */}}
{{- define "gpu-dra.env" -}}
{{- range $name, $value := . }}
{{- if $value }}
- name: {{ $name }}
  value: {{ $value | toString | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* The mode, or nothing for off, which YAML reads as false unless it is quoted. */}}
{{- define "gpu-dra.enforcement" -}}
{{- if has .Values.enforcement.mode (list "audit" "enforce") }}{{ .Values.enforcement.mode }}{{ end }}
{{- end }}

{{/* Something if MPS is on, by our value or by the Go chart's. */}}
{{- define "gpu-dra.mps" -}}
{{- if or .Values.mps.enabled .Values.featureGates.MPSSupport }}on{{ end }}
{{- end }}

{{/* The mode, or nothing for off. */}}
{{- define "gpu-dra.mpsForShares" -}}
{{- if has .Values.mps.forShares (list "single-user" "multi-user") }}{{ .Values.mps.forShares }}{{ end }}
{{- end }}

{{- define "gpu-dra.gates" -}}
{{- $gates := deepCopy .Values.featureGates }}
{{- if .Values.mps.enabled }}
{{- $_ := set $gates "MPSSupport" true }}
{{- end }}
{{- toYaml $gates }}
{{- end }}

{{- define "gpu-dra.migLayout" -}}
{{- if kindIs "map" .Values.mig.layout }}
{{- range $gpu, $profiles := .Values.mig.layout }}{{ $gpu }}={{ join "," $profiles }};{{ end }}
{{- else }}
{{- .Values.mig.layout | default "" }}
{{- end }}
{{- end }}

{{/* A pod's scheduling and security. Takes the root context and the component's values. */}}
{{- define "gpu-dra.podSettings" -}}
{{- $values := last . }}
{{- $renamed := dict "imagePullSecrets" (first .).Values.imagePullSecrets "securityContext" $values.podSecurityContext }}
{{- range $field, $value := merge $renamed (pick $values "priorityClassName" "nodeSelector" "affinity" "tolerations") }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the user's resources, and our CPU and memory requests. Helm would merge ours with a lower limit of theirs. */}}
{{- define "gpu-dra.resources" -}}
{{ dict "resources" (first . | default (dict "requests" (dict "cpu" (index . 1) "memory" (index . 2)))) | toYaml }}
{{- end }}

{{/* Not empty on OpenShift, which picks each unprivileged pod's user, and admits a privileged one only by an SCC. */}}
{{- define "gpu-dra.openShift" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}

{{- define "gpu-dra.shares" -}}
{{- $isOn := ne (get .Values.featureGates "ConsumableShares" | toString) "false" }}
{{- if and $isOn .Values.consumableShares (ne (toString .Values.consumableShares) "disabled") }}on{{ end }}
{{- end }}

{{/* The port on which a token opens the tenant labels, or nothing. The default is here for `--reuse-values`. */}}
{{- define "gpu-dra.metricsTlsPort" -}}
{{- with .Values.kubeletPlugin.metrics }}
{{- if and .enabled (not .anonymousTenantLabels) (include "gpu-dra.gpus" $) }}{{ .tlsPort | default 8443 }}{{ end }}
{{- end }}
{{- end }}

{{/*
The next three features have rights that only the admission policy can confine to a node, so each needs that too.
*/}}
{{- define "gpu-dra.replacesMpsPods" -}}
{{- if and .Values.admissionPolicy.enabled (include "gpu-dra.mps" .) }}on{{ end }}
{{- end }}

{{- define "gpu-dra.removesResources" -}}
{{- if and .Values.admissionPolicy.enabled .Values.extendedResources.enabled (not .Values.kubeletPlugin.ignoreDevicePlugins) }}on{{ end }}
{{- end }}

{{/* The namespaces that have MPS Deployments of the Go driver, joined by commas. */}}
{{- define "gpu-dra.goDriverNamespaces" -}}
{{- if .Values.admissionPolicy.enabled }}
{{- $namespaces := compact (list .Values.goDriverNamespace) }}
{{- if not $namespaces }}
{{- range (lookup "apps/v1" "Deployment" "" "").items }}
{{- $isPrivileged := dig "spec" "template" "spec" "hostPID" false . }}
{{- if and $isPrivileged (hasPrefix "mps-control-daemon-" .metadata.name) }}
{{- $namespaces = append $namespaces .metadata.namespace }}
{{- end }}
{{- end }}
{{- end }}
{{- $namespaces | uniq | sortAlpha | join "," }}
{{- end }}
{{- end }}

{{/*
A role and its binding. Takes the root context, and a `kind`, `name`, `account` and `rules`, and perhaps a `namespace`
and `annotations`. Each rule lists an API group, a resource, its verbs, and perhaps the objects' names.
*/}}
{{- define "gpu-dra.role" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $metadata := merge (pick $role "name" "namespace" "annotations") (dict "labels" (include "gpu-dra.labels" $root | fromYaml)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  {{- range $role.rules }}
  - apiGroups: [{{ index . 0 | quote }}]
    resources: [{{ index . 1 }}]
    verbs: [{{ index . 2 }}]
    {{- with slice . 3 }}
    resourceNames: {{ toJson . }}
    {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role.kind }}, name: {{ quote $role.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $role.account }}, namespace: {{ include "gpu-dra.namespace" $root | quote }}}
{{- end }}

{{- define "gpu-dra.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  {{- if not (include "gpu-dra.openShift" .) }}
  runAsUser: 65532
  {{- end }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A ValidatingAdmissionPolicy up to its spec, after its binding. Takes the root context and the end of its name. */}}
{{- define "gpu-dra.policy" -}}
{{- $name := printf "%s-%s" (include "gpu-dra.fullname" (first .)) (last .) }}
{{- $metadata := dict "name" $name "labels" (include "gpu-dra.labels" (first .) | fromYaml) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- toYaml $metadata | nindent 2 }}
{{- end }}

{{/* Empty for `observe`, which is also what an upgrade with --reuse-values gets. */}}
{{- define "gpu-dra.repairs" -}}
{{- if has (.Values.repair).mode (list "reset" "evict") }}{{ .Values.repair.mode }}{{ end }}
{{- end }}

{{/* The annotation that leads from an alert to its runbook. Takes the root context and the alert's name. */}}
{{- define "gpu-dra.runbook" -}}
{{- $page := (first .).Values.prometheus.rules.runbookURL -}}
{{ $page | empty | ternary "runbook" "runbook_url" }}: {{ printf "%s#%s" ($page | default "docs/runbooks.md") (lower (last .)) | quote }}
{{- end }}
