{{- /* The controller's rights over DaemonSets, templates and classes would otherwise cover all of them. */}}
{{- if and .Values.admissionPolicy.enabled (include "gpu-dra.domains" .) }}
{{ include "gpu-dra.policy" (list . "controller") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [UPDATE, DELETE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaimtemplates, deviceclasses], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "gpu-dra.namespace" . }}:{{ include "gpu-dra.fullname" . }}-controller'
  variables:
    - name: subject
      expression: "dyn(oldObject) == null ? dyn(object) : dyn(oldObject)"
  validations:
    - expression: >-
        request.resource.resource == 'deviceclasses'
        ? variables.subject.metadata.name == 'compute-domain-default-channel.nvidia.com'
        : variables.subject.metadata.?labels[?'resource.nvidia.com/computeDomain'].hasValue()
      message: the controller may change only the objects of ComputeDomains
      reason: Forbidden
    - expression: request.operation != 'UPDATE' || dyn(object).spec == variables.subject.spec
      message: the controller may remove an object's finalizer, but not change its spec
      reason: Forbidden
{{- end }}
