{{- /* Makes no object. It refuses, all at once, the values that the schema can't explain. */}}
{{- $values := .Values | toYaml | fromYaml }}
{{- $gates := $values.featureGates | default dict }}
{{- $mpsLabels := merge (include "gpu-dra.mpsSelector" . | fromYaml) (include "gpu-dra.labels" . | fromYaml) }}
{{- $domainMode := (($values.resources).computeDomains | default dict).imex | default dict | dig "mode" "" }}
{{- $withPluginSelector := merge (include "gpu-dra.pluginSelector" . | fromYaml) $mpsLabels }}

{{- /* The plugin would refuse such a layout only when it starts. */}}
{{- $profile := `[0-9][a-z0-9.+-]*` }}
{{- $item := printf `%s(\*(1[0-6]|[1-9]))?` $profile }}
{{- $gpu := `(\*|[0-9]{1,9}|gpu-[0-9a-z-]{1,64}|([0-9a-f]{1,8}:)?[0-9a-f]{1,2}:[01]?[0-9a-f]\.[0-7])` }}
{{- $badEntries := list }}
{{- $gpus := list }}
{{- range regexSplit "[;\n]" (include "gpu-dra.migLayout" . | lower) -1 }}
{{- $entry := regexReplaceAll `\s*([=,*])\s*` (trim .) "$1" | trimAll "," }}
{{- if $entry }}
{{- $key := contains "=" $entry | ternary (splitList "=" $entry | first | trimPrefix "gpu-") "*" }}
{{- $key = regexReplaceAll `^0:(.*:)` (regexReplaceAll `(^|:)0+([0-9a-f])` $key "$1$2") "$1" }}
{{- $count := 0 }}
{{- range splitList "=" $entry | last | splitList "," }}
{{- $count = add $count (regexFind `\*[0-9]+$` . | trimPrefix "*" | default "1" | atoi) }}
{{- end }}
{{- if or (has $key $gpus) (gt $count 16) (not (regexMatch (printf `^(%s=,*)?(none|%s\*|%s(,%s)*)$` $gpu $profile $item $item) $entry)) }}
{{- $badEntries = append $badEntries $entry }}
{{- end }}
{{- $gpus = append $gpus $key }}
{{- end }}
{{- end }}

{{- /* Each is a condition and its message. The Go chart's values come first. */}}
{{- $checks := list
  (list (and (not (include "gpu-dra.gpus" .)) (not (include "gpu-dra.domains" .)))
    "resources.gpus.enabled=false: that leaves nothing to serve. Set resources.computeDomains.enabled=true")
  (list (and (not (include "gpu-dra.gpus" .)) (or $values.imex.enabled (include "gpu-dra.mps" .) (include "gpu-dra.enforcement" .) (include "gpu-dra.repairs" .) (include "gpu-dra.shares" .)))
    "resources.gpus.enabled=false: imex.enabled, MPS, enforcement, repair and consumableShares need the GPU plugin. Turn them off")
  (list (and $values.imex.enabled (include "gpu-dra.domains" .) (not (include "gpu-dra.statedImexMode" .))
      (or (($values.resources).computeDomains).enabled (lookup "apps/v1" "DaemonSet" (include "gpu-dra.namespace" .) (printf "%s-imex" (include "gpu-dra.fullname" .)))))
    "imex.mode: with both pools and ComputeDomains, say who runs nvidia-imex: hostManaged for the hosts, or driverManaged for this chart")
  (list (and $values.imex.mode $domainMode (include "gpu-dra.domains" .) (ne $values.imex.mode $domainMode))
    "imex.mode: resources.computeDomains.imex.mode says something else, and a node has one nvidia-imex. Remove one")
  (list (regexMatch "(dra-driver-nvidia-gpu|k8s-dra-driver-gpu)$" $values.image.repository)
    "image.repository: that is the Go driver's image. Name this driver's, and its tag")
  (list $values.nvidiaCtkPath "nvidiaCtkPath: this driver needs no container toolkit. Remove the value")
  (list $values.altProcDevices "altProcDevices: for a node without GPUs, set simulation.enabled")
  (list $values.namespace "namespace: use Helm's --namespace, or namespaceOverride")
  (list $gates.DRAListTypeAttributes "featureGates.DRAListTypeAttributes: every attribute has one value here. Remove the gate")

  (list $badEntries
    (printf "mig.layout: %q is no layout, or repeats a GPU. Give a profile such as 1g.10gb, or lists such as 0=3g.40gb,1g.10gb*4;1=none" (join ";" $badEntries)))
  (list (and (.Values.tenantStatus).enabled (not (include "gpu-dra.gpus" .))) "tenantStatus.enabled: it needs resources.gpus.enabled")
  (list (and $values.mps.enabled (not (dig "MPSSupport" true $gates)))
    "mps.enabled: featureGates.MPSSupport=false says the opposite. Remove one")
  (list (and (include "gpu-dra.mpsForShares" .) (not (and (include "gpu-dra.mps" .) (include "gpu-dra.shares" .))))
    "mps.forShares: it needs mps.enabled and consumableShares")
  (list (and (include "gpu-dra.mpsForShares" .) (not $values.mps.shareAcrossNamespaces))
    "mps.forShares: shares of one GPU get one MPS daemon and so one /dev/shm, where they can read each other's data, whatever their namespaces. To accept that, set mps.shareAcrossNamespaces=true")
  (list (and (include "gpu-dra.repairs" .) (not (dig "NVMLDeviceHealthCheck" true $gates)))
    "repair.mode: it needs health checks. Remove featureGates.NVMLDeviceHealthCheck=false")
  (list (and (eq (include "gpu-dra.repairs" .) "evict") (not $values.admissionPolicy.enabled))
    "repair.mode=evict: it needs admissionPolicy.enabled, or one node could have another node's pods evicted")
  (list (and $values.hardMemoryLimits (not (include "gpu-dra.shares" .))) "hardMemoryLimits: it needs consumableShares")
  (list (deepEqual ($values.health).xids list)
    "health.xids: an empty list would turn every XID off. Remove the value for the defaults, or set it to none")
  (list (and (or (include "gpu-dra.mps" .) (include "gpu-dra.ownImex" .)) (deepEqual $withPluginSelector $mpsLabels))
    "selectorLabelsOverride: it selects the MPS pods or the IMEX pods too. Add a label that only the plugin's have")
  (list (and (or $values.prometheus.podMonitor.enabled ($values.prometheus.dashboard).enabled $values.prometheus.rules.enabled) (not $values.kubeletPlugin.metrics.enabled))
    "prometheus: it needs kubeletPlugin.metrics.enabled") }}

{{- $refusals := list }}
{{- range $checks }}
{{- if first . }}
{{- $refusals = append $refusals (last .) }}
{{- end }}
{{- end }}
{{- with $refusals }}
{{- fail (printf "these values can't be honoured:\n- %s" (join "\n- " .)) }}
{{- end }}
