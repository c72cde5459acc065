{{- /* The uninstall hook's right to delete ResourceSlices would cover those of every driver. */}}
{{- if .Values.admissionPolicy.enabled }}
{{ include "gpu-dra.policy" (list . "uninstall") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [DELETE]}
  matchConditions:
    - name: is-the-hook
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "gpu-dra.namespace" . }}:{{ include "gpu-dra.fullname" . }}-uninstall'
  validations:
    - expression: oldObject.spec.driver == 'gpu.nvidia.com' && !has(oldObject.spec.nodeName)
      message: the uninstall may delete only the IMEX pools of gpu.nvidia.com
      reason: Forbidden
{{- end }}
