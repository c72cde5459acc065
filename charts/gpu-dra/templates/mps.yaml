{{- if include "gpu-dra.mps" . }}
{{- $plugin := .Values.kubeletPlugin }}
{{- $simulated := .Values.simulation.enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpu-dra.fullname" . }}-mps
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.mpsSelector" . | nindent 6 }}
  # The control daemons end with this pod, and their clients with them.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      # Enforcement exempts the pods that have the plugin's name and instance.
      labels: {{- merge (include "gpu-dra.mpsSelector" . | fromYaml) (include "gpu-dra.labels" . | fromYaml) | toYaml | nindent 8 }}
    spec:
      # The plugin's account, for what admission grants to it, such as OpenShift's privileged SCC.
      serviceAccountName: {{ include "gpu-dra.pluginAccount" . | quote }}
      automountServiceAccountToken: false
      # A daemon tells its clients apart by their PIDs.
      hostPID: true
      {{- include "gpu-dra.podSettings" (list . $plugin) | trim | nindent 6 }}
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
              "NVIDIA_VISIBLE_DEVICES" "void") | trim | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          {{- include "gpu-dra.resources" (list .Values.mps.resources "10m" "128Mi") | nindent 10 }}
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
