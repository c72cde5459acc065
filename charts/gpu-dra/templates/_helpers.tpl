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

{{- define "gpu-dra.image" -}}
{{ .Values.image.repository }}:{{ include "gpu-dra.tag" . }}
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
