{{- if .Values.prometheus.rules.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpu-dra.fullname" . }}
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- merge (include "gpu-dra.labels" . | fromYaml) .Values.prometheus.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: gpu-dra
      rules:
        - alert: GpuDraPluginDown
          expr: up{job="{{ include "gpu-dra.namespace" . }}/{{ include "gpu-dra.fullname" . }}"} == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{`The plugin on {{ $labels.node }} does not answer. GPU pods may not start or end there.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraPluginDown") | nindent 12 }}
        # A node without GPUs is unavailable for good, so this is only for those that were ready.
        - alert: GpuDraDriverLost
          expr: nvidia_dra_node_state{state="unavailable"} == 1 and on (node) max_over_time(nvidia_dra_node_state{state="ready"}[1d]) == 1
          for: 15m
          labels: {severity: critical}
          annotations:
            summary: {{`Node {{ $labels.node }} has lost its NVIDIA driver. Run gpu-dra doctor in its plugin's pod.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraDriverLost") | nindent 12 }}
        - alert: GpuDraGpuUnhealthy
          expr: nvidia_dra_gpu_healthy == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{`Device {{ $labels.gpu }} on {{ $labels.node }} has a fault. The node's events name it.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraGpuUnhealthy") | nindent 12 }}
        - alert: GpuDraGpuUnresponsive
          expr: nvidia_dra_unresponsive_gpus > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{`On {{ $labels.node }}, {{ $value }} GPUs do not answer.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraGpuUnresponsive") | nindent 12 }}
        - alert: GpuDraPodOnUnhealthyDevice
          expr: nvidia_dra_unhealthy_device_holders > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: {{`Pod {{ $labels.namespace }}/{{ $labels.pod }} holds {{ $labels.device }} on {{ $labels.node }}, which is unhealthy.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraPodOnUnhealthyDevice") | nindent 12 }}
        - alert: GpuDraPrepareFailing
          expr: increase(nvidia_dra_node_prepare_errors_total[5m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{`Claims keep failing to prepare on {{ $labels.node }}. The waiting pods' events say why.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraPrepareFailing") | nindent 12 }}
        - alert: GpuDraUnprepareFailing
          expr: increase(nvidia_dra_node_unprepare_errors_total[5m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{`Claims keep failing to unprepare on {{ $labels.node }}, so their pods stay in Terminating.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraUnprepareFailing") | nindent 12 }}
        - alert: GpuDraReleaseStuck
          expr: nvidia_dra_pending_releases > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{`On {{ $labels.node }}, the devices of {{ $value }} ended claims are not yet restored.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraReleaseStuck") | nindent 12 }}
        {{- if include "gpu-dra.domains" . }}
        - alert: GpuDraImexDaemonFailing
          expr: increase(nvidia_dra_imex_daemon_failures_total[10m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{`nvidia-imex keeps failing on {{ $labels.node }}, so no multi-node job starts there.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraImexDaemonFailing") | nindent 12 }}
        - alert: GpuDraDomainChannelsExhausted
          expr: nvidia_dra_compute_domain_channels{state="free"} == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: No IMEX channel is left for a new ComputeDomain.
            {{- include "gpu-dra.runbook" (list $ "GpuDraDomainChannelsExhausted") | nindent 12 }}
        {{- end }}
        {{- with include "gpu-dra.enforcement" . }}
        - alert: GpuDraEnforcementInactive
          expr: nvidia_dra_enforcement_active{mode="{{ . }}"} == 0 and on (node) nvidia_dra_node_state{state="ready"} == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{`The device rules are not in force on {{ $labels.node }}. The node's events say why.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraEnforcementInactive") | nindent 12 }}
        # A series begins at its first open, which increase() would miss, and goes an hour after its last.
        - alert: GpuDraUnclaimedDeviceOpened
          expr: nvidia_dra_unclaimed_device_opens_total > 0
          labels: {severity: info}
          annotations:
            summary: {{`Pod {{ $labels.namespace }}/{{ $labels.pod }} opened {{ $labels.device }} without a claim, which was {{ $labels.verdict }}.`}}
            {{- include "gpu-dra.runbook" (list $ "GpuDraUnclaimedDeviceOpened") | nindent 12 }}
        {{- end }}
{{- end }}
