{{- $plugin := .Values.kubeletPlugin }}
{{- $simulated := .Values.simulation.enabled }}
{{- $registry := $plugin.kubeletRegistrarDirectoryPath | default (printf "%s/plugins_registry" $plugin.kubeletRootDirectoryPath) | clean }}
{{- $plugins := $plugin.kubeletPluginsDirectoryPath | default (printf "%s/plugins" $plugin.kubeletRootDirectoryPath) | clean }}
{{- $state := printf "%s/gpu.nvidia.com" $plugins }}
{{- $domainState := include "gpu-dra.domainPlugin" . | empty | ternary "" (printf "%s/compute-domain.nvidia.com" $plugins) }}
{{- $labelsCliques := include "gpu-dra.labelsCliques" . | empty | not }}
{{- $driverRoot := $simulated | ternary "/var/lib/gpu-sim" (clean .Values.nvidiaDriverRoot) }}

{{- /* The GPU Operator mounts its root anew on each driver restart. Only a mount of the parent shows that. */}}
{{- $throughParent := and (not $simulated) (ne $driverRoot "/") }}

{{- $tlsPort := include "gpu-dra.metricsTlsPort" . }}
{{- $tlsSecret := and $tlsPort $plugin.metrics.tlsSecret }}
{{- $gates := list }}
{{- range $gate, $on := include "gpu-dra.gates" . | fromYaml }}
{{- $gates = append $gates (printf "%s=%t" $gate $on) }}
{{- end }}
{{- $hasSimulatedIommu := and $simulated (has "PassthroughSupport=true" $gates) }}
{{- $sharedEnv := dict
  "NVIDIA_DRIVER_ROOT" $driverRoot
  "DRIVER_ROOT_CTR_PATH" ($throughParent | ternary (printf "/driver-root-parent/%s" (base $driverRoot)) "/driver-root")
  "NVIDIA_DEV_ROOT" .Values.nvidiaDevRoot
  "DRIVER_SEARCH_PATH" (join ":" .Values.driverSearchPath)
  "PROC_ROOT" ($simulated | ternary "/driver-root/proc" "")
  "SYS_ROOT" ($simulated | ternary "/driver-root/sys" "")
  "KUBELET_REGISTRAR_DIRECTORY_PATH" $registry
  "KUBELET_PLUGINS_DIRECTORY_PATH" $plugins
  "VOLUME_ROOT" $plugin.volumeDirectoryPath
  "CDI_ROOT" "/var/run/cdi"
  "CDI_FORMAT" $plugin.cdiFormat
  "METRICS_PATH" $plugin.metrics.metricsPath
  "MASK_NVIDIA_DRIVER_PARAMS" (eq (toString .Values.maskNvidiaDriverParams | lower) "true")
  "SKIP_CDI_CHECK" $plugin.skipCdiCheck
  "LOG_VERBOSITY" .Values.logVerbosity
  "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- $gpuEnv := dict
  "HOST_SOCKETS" (join "," .Values.hostSockets)
  "EXTRA_DEVICE_NODES" (join "," .Values.extraDeviceNodes)
  "KMSG_PATH" ($simulated | ternary "/driver-root/dev/kmsg" "")
  "LD_PRELOAD" ($hasSimulatedIommu | ternary "/driver-root/usr/lib/libgpu-sim-sysfs.so" "")
  "HTTPS_ENDPOINT" ($tlsPort | empty | ternary "" (printf ":%s" $tlsPort))
  "METRICS_TLS_DIRECTORY" ($tlsSecret | empty | ternary "" "/metrics-tls")
  "ANONYMOUS_TENANT_LABELS" $plugin.metrics.anonymousTenantLabels
  "UNHEALTHY_XIDS" (join "," (.Values.health).xids)
  "REPAIR" (include "gpu-dra.repairs" .)
  "MAX_RESETS" (.Values.repair).maxResets
  "MAX_FAULTY_GPUS" (.Values.repair).maxFaultyGpus
  "REBOOT_SENTINEL" "/run/gpu-dra/reboot-required"
  "SKIP_HAND_OVER_CHECK" $plugin.skipHandOverCheck
  "ALLOW_POWER_SETTINGS" (.Values.powerSettings).enabled
  "MAX_GRAPHICS_MHZ" (.Values.powerSettings).maxGraphicsMHz
  "HARD_MEMORY_LIMITS" .Values.hardMemoryLimits
  "FORCE_ROLLOUT" $plugin.forceRollout
  "MPS_DAEMONSET" (include "gpu-dra.replacesMpsPods" . | empty | ternary "" (printf "%s/%s-mps" (include "gpu-dra.namespace" .) (include "gpu-dra.fullname" .)))
  "MPS_POD_CHECKSUM" (include "gpu-dra.mpsChecksum" .)
  "MPS_SHARE_ACROSS_NAMESPACES" .Values.mps.shareAcrossNamespaces
  "REMOVE_DEVICE_PLUGIN_RESOURCES" (include "gpu-dra.removesResources" . | empty | not)
  "GO_DRIVER_NAMESPACES" (include "gpu-dra.goDriverNamespaces" .)
  "MIG_LAYOUT" (include "gpu-dra.migLayout" .)
  "MIG_PROFILES" (join "," .Values.mig.profiles)
  "MIG_LAYOUT_MODE" .Values.mig.mode
  "CONSUMABLE_SHARES" .Values.consumableShares
  "MPS_FOR_SHARES" (include "gpu-dra.mpsForShares" .)
  "IGNORE_DEVICE_PLUGINS" $plugin.ignoreDevicePlugins
  "GPU_CLIQUE_LABEL_ENABLED" (toString $labelsCliques)
  "OWN_IMEX_DAEMON" (include "gpu-dra.ownImex" . | empty | not)
  "ENFORCEMENT" (include "gpu-dra.enforcement" .)
  "ENFORCEMENT_EXEMPT_NAMESPACES" (join "," .Values.enforcement.exemptNamespaces)
  "FEATURE_GATES" (join "," $gates) }}
{{- $domains := include "gpu-dra.domainValues" . | fromYaml }}
{{- $domainEnv := dict
  "NAMESPACE" (include "gpu-dra.namespace" .)
  "IMEX_MODE" (include "gpu-dra.imexMode" .)
  "IMEX_HOST_SOCKET_PATH" $domains.imex.hostSocketPath
  "CLAIMS_PER_NODE" (include "gpu-dra.domains" . | empty | ternary "0" $domains.claimsPerNode)
  "ALL_CHANNELS_NAMESPACES" (join "," $domains.allChannelsNamespaces)
  "IMEX_DAEMONSET" (include "gpu-dra.replacesImexPods" . | empty | ternary "" (printf "%s/%s-imex" (include "gpu-dra.namespace" .) (include "gpu-dra.fullname" .)))
  "FEATURE_GATES" (has "DeviceMetadata=true" $gates | ternary "DeviceMetadata=true" "")
  "IMEX_POD_CHECKSUM" (include "gpu-dra.imexChecksum" .)
  "GPU_CLIQUE_LABEL_ENABLED" (and $labelsCliques (not (include "gpu-dra.gpus" .))) }}

{{- $containers := list }}
{{- if include "gpu-dra.gpus" . }}
{{- $containers = append $containers (dict "name" "gpus" "command" "plugin" "env" $gpuEnv "values" $plugin.containers.gpus
  "requests" (list "50m" "128Mi") "endpoint" $plugin.metrics.gpuHttpEndpoint "port" "metrics" "tlsPort" $tlsPort) }}
{{- end }}
{{- if $domainState }}
{{- $values := merge (deepCopy ($plugin.containers.computeDomains | default dict))
  (dict "healthcheckPort" 51515 "securityContext" (dict "privileged" true "readOnlyRootFilesystem" true)) }}
{{- $containers = append $containers (dict "name" "compute-domains" "command" "compute-domain-plugin" "env" $domainEnv "values" $values
  "requests" (list "10m" "64Mi") "endpoint" ($plugin.metrics.computeDomainHttpEndpoint | default ":8081") "port" "domain-metrics") }}
{{- end -}}

apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpu-dra.fullname" . }}-kubelet-plugin
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.pluginSelector" . | nindent 6 }}
  {{- /* Helm merges maps, so a maxUnavailable of the user's arrives beside our maxSurge. */}}
  {{- $strategy := deepCopy $plugin.updateStrategy }}
  {{- if eq ($strategy.type | default "") "OnDelete" }}
  {{- $_ := unset $strategy "rollingUpdate" }}
  {{- else if not (has (dig "rollingUpdate" "maxUnavailable" 0 $strategy | toString) (list "0" "0%")) }}
  {{- /* Without a surge the old pod would be gone before a bad value shows, so that pace goes to the surge. */}}
  {{- $pace := $strategy.rollingUpdate.maxUnavailable }}
  {{- $_ := set $strategy "rollingUpdate" ($plugin.forceRollout | default false | ternary
    (dict "maxSurge" 0 "maxUnavailable" $pace) (dict "maxSurge" $pace "maxUnavailable" 0)) }}
  {{- end }}
  {{- with $plugin.minReadySeconds }}
  minReadySeconds: {{ . }}
  {{- end }}
  updateStrategy: {{- toYaml $strategy | nindent 4 }}
  template:
    metadata:
      labels: {{- merge (include "gpu-dra.pluginSelector" . | fromYaml) (include "gpu-dra.labels" . | fromYaml) ($plugin.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $plugin.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "gpu-dra.pluginAccount" . | quote }}
      # Longer than the 45 s that the kubelet gives a prepare, so that one under way can finish.
      terminationGracePeriodSeconds: 50
      {{- if or $plugin.metrics.enabled (eq .Values.mig.mode "apply") (not $plugin.skipHandOverCheck) (include "gpu-dra.repairs" .) (include "gpu-dra.shares" .) (has "PassthroughSupport=true" $gates) }}
      # NVML shows only the processes of its caller's PID namespace. Usage, hand-overs and changes to a GPU need them all.
      hostPID: true
      {{- end }}
      {{- include "gpu-dra.podSettings" (list . $plugin) | trim | nindent 6 }}
      {{- if $simulated }}
      initContainers:
        - name: simulate
          image: {{ printf "%s:%s" .Values.simulation.image.repository (.Values.simulation.image.tag | default (include "gpu-dra.tag" .)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - create
            - /driver-root
            - --profile={{ .Values.simulation.profile }}
            - --gpus={{ .Values.simulation.gpus }}
            {{- with .Values.simulation.nvlink }}
            - --nvlink={{ . }}
            {{- end }}
            {{- if $hasSimulatedIommu }}
            - --iommu=iommufd
            {{- end }}
            {{- if has "FabricManagerPartitioning=true" $gates }}
            - --fabric-manager
            {{- end }}
            - --host-root=/host-root
            - {{ printf "--host-driver-root=%s" .Values.nvidiaDriverRoot | quote }}
          securityContext: {{- toYaml $plugin.containers.gpus.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: driver-root, mountPath: /driver-root}
            - {name: host-root, mountPath: /host-root, readOnly: true}
      {{- end }}
      containers:
        {{- range $own := $containers }}
        {{- $container := $own.values }}
        {{- $env := merge (dict "HEALTHCHECK_PORT" $container.healthcheckPort "HTTP_ENDPOINT" ($plugin.metrics.enabled | ternary $own.endpoint "")) $own.env $sharedEnv }}
        {{- range $container.env }}
        {{- $_ := unset $env .name }}
        {{- end }}
        - name: {{ $own.name }}
          image: {{ include "gpu-dra.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [{{ $own.command }}]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- include "gpu-dra.env" $env | trim | nindent 12 }}
            {{- with $container.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          securityContext: {{- toYaml $container.securityContext | nindent 12 }}
          {{- include "gpu-dra.resources" (prepend $own.requests $container.resources) | nindent 10 }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- if $plugin.metrics.enabled }}
          ports:
            - {name: {{ $own.port }}, containerPort: {{ splitList ":" $own.endpoint | last }}}
            {{- with $own.tlsPort }}
            - {name: metrics-tls, containerPort: {{ . }}}
            {{- end }}
          {{- end }}
          {{- if gt (int $container.healthcheckPort) 0 }}
          startupProbe:
            grpc: {port: {{ $container.healthcheckPort }}, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            grpc: {port: {{ $container.healthcheckPort }}, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
          readinessProbe:
            grpc: {port: {{ $container.healthcheckPort }}, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 10
          {{- end }}
          volumeMounts:
            # The kubelet and the runtime are told the next paths, so each is the same as on the host.
            - {name: registry, mountPath: {{ quote $registry }}}
            - {name: state, mountPath: {{ quote $state }}}
            {{- with $domainState }}
            - {name: domain-state, mountPath: {{ quote . }}}
            {{- end }}
            # Bidirectional, so that the plugin can lift a noexec for the host.
            - {name: volumes, mountPath: {{ quote $plugin.volumeDirectoryPath }}, mountPropagation: Bidirectional}
            - {name: cdi, mountPath: /var/run/cdi}
            # A reboot empties the host's /run, and so removes the reboot sentinel.
            - {name: run, mountPath: /run/gpu-dra}
            - name: driver-root
              mountPath: {{ $throughParent | ternary "/driver-root-parent" "/driver-root" }}
              mountPropagation: HostToContainer
              readOnly: {{ not $simulated }}
            # Shows the host's mount flags, processes and kubelet state. Its /dev, a mount of its own, stays writable for /dev/char.
            - {name: host-root, mountPath: /host-root, mountPropagation: HostToContainer, readOnly: true}
            {{- if and $tlsSecret $own.tlsPort }}
            - {name: metrics-tls, mountPath: /metrics-tls, readOnly: true}
            {{- end }}
        {{- end }}
      volumes:
        {{- with $domainState }}
        - name: domain-state
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with $tlsSecret }}
        - name: metrics-tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range $name, $path := dict
          "registry" $registry
          "state" $state
          "volumes" $plugin.volumeDirectoryPath
          "run" "/run/gpu-dra"
          "cdi" $plugin.cdiDirectoryPath
          "driver-root" ($throughParent | ternary (dir $driverRoot) $driverRoot)
          "host-root" "/" }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
