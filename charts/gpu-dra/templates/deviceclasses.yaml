{{- $extended := .Values.extendedResources }}
{{- $classes := list (dict "name" "gpu" "type" "gpu" "resource" ($extended.enabled | ternary "gpu" "")) (dict "name" "mig" "type" "mig") (dict "name" "vfio.gpu" "type" "vfio") }}
{{- if .Values.imex.enabled }}
{{- $classes = append $classes (dict "name" "imex" "type" "imex-channel") }}
{{- end }}
{{- range $extended.enabled | ternary $extended.migProfiles list }}
{{- /* No name may have a plus, so the device plugin writes a dot. Either spelling may be listed. */}}
{{- $name := replace "+" "." . }}
{{- $classes = append $classes (dict "name" (printf "%s.mig" $name) "type" "mig" "profile" (replace "gb." "gb+" .) "resource" (printf "mig-%s" $name)) }}
{{- end }}
{{- range include "gpu-dra.gpus" . | empty | ternary list (uniq $classes) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ .name }}.nvidia.com
  labels: {{- include "gpu-dra.labels" $ | nindent 4 }}
  {{- if and (eq .name "gpu") ($.Values.tenantStatus).enabled }}
  annotations:
    gpu.nvidia.com/usage-namespace: {{ include "gpu-dra.namespace" $ | quote }}
  {{- end }}
spec:
  {{- with .resource }}
  extendedResourceName: nvidia.com/{{ . }}
  {{- end }}
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ .type }}'
          {{- with .profile }} && device.attributes['gpu.nvidia.com'].profile == '{{ . }}'{{ end }}
{{- end }}
