{{- /* Only Kubernetes 1.34 has placeholders. Without device taints, nothing in a slice can keep a class off them. */}}
{{- if and .Values.admissionPolicy.enabled (include "gpu-dra.shares" .) }}
{{ include "gpu-dra.policy" (list . "placeholders") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
  validations:
    # A claim that has one already must still be able to end.
    - expression: >-
        oldObject.?status.?allocation.hasValue() ||
        !object.?status.?allocation.?devices.?results.orValue([]).exists(result,
        result.driver == 'gpu.nvidia.com' && result.device.startsWith('placeholder-'))
      message: >-
        a placeholder of gpu.nvidia.com is no GPU, and can't be allocated. Have the DeviceClass select
        device.attributes['gpu.nvidia.com'].type == 'gpu' or 'mig'
      reason: Forbidden
{{- end }}
