{{- $classes := dict "gpu" "gpu" "mig" "mig" }}
{{- if .Values.imex.enabled }}
{{- $_ := set $classes "imex" "imex-channel" }}
{{- end }}
{{- range $class, $type := $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $class }}.nvidia.com
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
{{- end }}
