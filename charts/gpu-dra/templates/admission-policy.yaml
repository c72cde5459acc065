{{- if .Values.admissionPolicy.enabled }}
{{- $name := printf "%s-own-node" (include "gpu-dra.fullname" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: is-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ include "gpu-dra.namespace" . }}:{{ include "gpu-dra.pluginAccount" . }}'
  variables:
    # The API server takes it from the pod that the token is bound to.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
  validations:
    - expression: variables.node != ''
      message: the plugin needs a token that is bound to a pod on a node
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'resourceslices' || [variables.before, variables.after].all(slice,
        slice == null || slice.spec.driver == 'gpu.nvidia.com' && slice.spec.?nodeName.orValue('') == variables.node)
      messageExpression: "'the plugin on ' + variables.node + ' may write only the gpu.nvidia.com slices of that node'"
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'resourceclaims' ||
        variables.before.?status.?allocation.?devices.?results.orValue([]).exists(result,
        result.driver == 'gpu.nvidia.com' && result.pool == variables.node) &&
        variables.after.?status.?allocation == variables.before.?status.?allocation &&
        variables.after.?status.?reservedFor == variables.before.?status.?reservedFor
      messageExpression: "'the plugin on ' + variables.node + ' may write only the device status of claims on that node'"
      reason: Forbidden
    - expression: request.resource.resource != 'nodes' || request.name == variables.node
      messageExpression: "'the plugin on ' + variables.node + ' may change only that Node'"
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
