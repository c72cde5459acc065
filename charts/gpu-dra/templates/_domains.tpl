{{/* Not empty unless resources.gpus.enabled is false. */}}
{{- define "gpu-dra.gpus" -}}
{{- if ne (toString ((.Values.resources).gpus).enabled) "false" }}on{{ end }}
{{- end }}

{{/* resources.computeDomains, with the defaults that an upgrade with --reuse-values lacks. */}}
{{- define "gpu-dra.domainValues" -}}
{{- merge (deepCopy ((.Values.resources).computeDomains | default dict)) (dict "imex" dict "claimsPerNode" 32) | toYaml }}
{{- end }}

{{/*
Not empty if ComputeDomains are served. If resources.computeDomains.enabled is unset, they are served when the GPUs are
not, or when the cluster has a domain. The lookup's result is kept in .Values, so that the cluster is asked only once.
*/}}
{{- define "gpu-dra.domains" -}}
{{- $enabled := ((.Values.resources).computeDomains).enabled }}
{{- if kindIs "bool" $enabled }}
{{- if $enabled }}on{{ end }}
{{- else if not (include "gpu-dra.gpus" .) }}on
{{- else if .Capabilities.APIVersions.Has "resource.nvidia.com/v1beta1/ComputeDomain" }}
{{- if not (hasKey .Values "foundDomains") }}
{{- $found := lookup "resource.nvidia.com/v1beta1" "ComputeDomain" "" "" | dig "items" list | empty | not }}
{{- /* A deleted domain's pods may still run, and then its channel is still assigned. */}}
{{- range (lookup "v1" "ConfigMap" (include "gpu-dra.namespace" .) "").items }}
{{- $found = or $found (hasKey (.metadata.labels | default dict) "resource.nvidia.com/computeDomain") }}
{{- end }}
{{- $_ := set .Values "foundDomains" $found }}
{{- end }}
{{- if .Values.foundDomains }}on{{ end }}
{{- end }}
{{- end }}

{{/* A node has one nvidia-imex, so pools and ComputeDomains share the mode. Pools began with the host's daemon. */}}
{{- define "gpu-dra.imexMode" -}}
{{- include "gpu-dra.statedImexMode" . | default (.Values.imex.enabled | ternary "hostManaged" "driverManaged") }}
{{- end }}

{{/* The Go chart's values have a mode even with ComputeDomains off. */}}
{{- define "gpu-dra.statedImexMode" -}}
{{- .Values.imex.mode | default (and (include "gpu-dra.domains" .) (((.Values.resources).computeDomains).imex).mode) | default "" }}
{{- end }}

{{/* Not empty if the chart runs nvidia-imex. */}}
{{- define "gpu-dra.ownImex" -}}
{{- if and (or .Values.imex.enabled (include "gpu-dra.domains" .)) (eq (include "gpu-dra.imexMode" .) "driverManaged") }}on{{ end }}
{{- end }}

{{/* Not empty if the plugin's pod has the container compute-domains, which also chooses the node's nvidia-imex. */}}
{{- define "gpu-dra.domainPlugin" -}}
{{- or (include "gpu-dra.domains" .) (include "gpu-dra.ownImex" .) }}
{{- end }}

{{/* Only the admission policy can confine the right to replace a pod to one node. */}}
{{- define "gpu-dra.replacesImexPods" -}}
{{- if and .Values.admissionPolicy.enabled (include "gpu-dra.ownImex" .) }}on{{ end }}
{{- end }}

{{- define "gpu-dra.labelsCliques" -}}
{{- $isAsked := or .Values.imex.enabled (.Values.kubeletPlugin.containers.computeDomains).gpuCliqueLabelEnabled }}
{{- if or $isAsked (and (include "gpu-dra.gpus" .) (include "gpu-dra.domains" .)) }}on{{ end }}
{{- end }}

{{/* The port of the controller's metrics, which are all about ComputeDomains, or nothing. */}}
{{- define "gpu-dra.controllerMetrics" -}}
{{- if and (include "gpu-dra.domains" .) (ne (toString (.Values.controller.metrics).enabled) "false") }}
{{- (.Values.controller.metrics).httpEndpoint | default ":8080" }}
{{- end }}
{{- end }}

{{- define "gpu-dra.imexSelector" -}}
{{ dict (printf "%s-component" (include "gpu-dra.name" .)) "imex" | toYaml }}
{{- end }}

{{/* The IMEX pod's spec. */}}
{{- define "gpu-dra.imexPod" -}}
{{- $plugin := .Values.kubeletPlugin }}
{{- $simulated := .Values.simulation.enabled }}
{{- $secret := .Values.imex.tlsSecret -}}
# The plugin's account, for what admission grants to it, such as OpenShift's privileged SCC.
serviceAccountName: {{ include "gpu-dra.pluginAccount" . | quote }}
automountServiceAccountToken: false
{{- include "gpu-dra.podSettings" (list . $plugin) | trim | nindent 0 }}
containers:
  - name: imex
    image: {{ include "gpu-dra.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    args: [imex-daemon]
    env:
      - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      {{- include "gpu-dra.env" (dict
        "IMEX_TLS_DIRECTORY" ($secret | empty | ternary "" "/imex-tls")
        "IMEX_TLS_NAME" (printf "%s-imex" (include "gpu-dra.fullname" .))
        "LOG_VERBOSITY" .Values.logVerbosity
        "NVIDIA_VISIBLE_DEVICES" "void") | trim | nindent 6 }}
    securityContext:
      privileged: true
      readOnlyRootFilesystem: true
    {{- include "gpu-dra.resources" (list .Values.imex.resources "10m" "64Mi") | nindent 4 }}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      - {name: run, mountPath: /run/gpu-dra}
      # After a crash, the daemon finds here which peers may still have this node's memory mapped.
      - {name: recovery, mountPath: /var/run/nvidia-imex}
      - {name: volumes, mountPath: {{ quote $plugin.volumeDirectoryPath }}, mountPropagation: HostToContainer, readOnly: true}
      {{- if $secret }}
      - {name: tls, mountPath: /imex-tls, readOnly: true}
      {{- end }}
      {{- if $simulated }}
      - {name: simulation, mountPath: /var/lib/gpu-sim}
      {{- end }}
volumes:
  {{- $paths := dict "run" "/run/gpu-dra" "recovery" "/run/gpu-dra/imex/recovery" "volumes" $plugin.volumeDirectoryPath }}
  {{- range $name, $path := merge $paths ($simulated | ternary (dict "simulation" "/var/lib/gpu-sim") dict) }}
  - name: {{ $name }}
    hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
  {{- end }}
  {{- with $secret }}
  - name: tls
    secret: {secretName: {{ quote . }}}
  {{- end }}
{{- end }}

{{/* It tells the plugin whether an IMEX pod is outdated. A change restarts the plugin, which then checks at once. */}}
{{- define "gpu-dra.imexChecksum" -}}
{{- if include "gpu-dra.ownImex" . -}}
{{- list (include "gpu-dra.imexPod" .) (include "gpu-dra.labels" .) | toJson | sha256sum | trunc 16 }}
{{- end }}
{{- end }}
