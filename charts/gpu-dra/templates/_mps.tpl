{{/* The MPS pod's spec. */}}
{{- define "gpu-dra.mpsPod" -}}
{{- $plugin := .Values.kubeletPlugin }}
{{- $simulated := .Values.simulation.enabled -}}
# The plugin's account, for what admission grants to it, such as OpenShift's privileged SCC.
serviceAccountName: {{ include "gpu-dra.pluginAccount" . | quote }}
automountServiceAccountToken: false
# A daemon tells its clients apart by their PIDs.
hostPID: true
{{- include "gpu-dra.podSettings" (list . $plugin) | trim | nindent 0 }}
containers:
  - name: mps
    image: {{ include "gpu-dra.image" . | quote }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    args: [mps]
    env:
      {{- include "gpu-dra.env" (dict
        "VOLUME_ROOT" $plugin.volumeDirectoryPath
        "PROC_ROOT" ($simulated | ternary "/var/lib/gpu-sim/proc" "")
        "LOG_VERBOSITY" .Values.logVerbosity
        "NVIDIA_VISIBLE_DEVICES" "void") | trim | nindent 6 }}
    securityContext:
      privileged: true
      readOnlyRootFilesystem: true
    {{- include "gpu-dra.resources" (list .Values.mps.resources "10m" "128Mi") | nindent 4 }}
    terminationMessagePolicy: FallbackToLogsOnError
    volumeMounts:
      # Bidirectional, so that clients get the pipe and shared memory that it mounts.
      - {name: volumes, mountPath: {{ quote $plugin.volumeDirectoryPath }}, mountPropagation: Bidirectional}
      {{- if $simulated }}
      - {name: simulation, mountPath: /var/lib/gpu-sim}
      {{- end }}
volumes:
  - name: volumes
    hostPath: {path: {{ quote $plugin.volumeDirectoryPath }}, type: DirectoryOrCreate}
  {{- if $simulated }}
  - name: simulation
    hostPath: {path: /var/lib/gpu-sim, type: DirectoryOrCreate}
  {{- end }}
{{- end }}

{{/* It tells the plugin whether an MPS pod is outdated. A change restarts the plugin, which then checks at once. */}}
{{- define "gpu-dra.mpsChecksum" -}}
{{- if include "gpu-dra.mps" . -}}
{{- list (include "gpu-dra.mpsPod" .) (include "gpu-dra.labels" .) | toJson | sha256sum | trunc 16 }}
{{- end }}
{{- end }}
