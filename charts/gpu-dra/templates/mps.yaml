{{- if include "gpu-dra.mps" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpu-dra.fullname" . }}-mps
  namespace: {{ include "gpu-dra.namespace" . | quote }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpu-dra.mpsSelector" . | nindent 6 }}
  # The control daemons end with this pod, and their clients with them. So the plugin replaces it, when it has none.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      # Enforcement exempts the pods that have the plugin's name and instance.
      labels: {{- merge (include "gpu-dra.mpsSelector" . | fromYaml) (include "gpu-dra.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        checksum/mps-pod: {{ include "gpu-dra.mpsChecksum" . | quote }}
    spec: {{- include "gpu-dra.mpsPod" . | nindent 6 }}
{{- end }}
