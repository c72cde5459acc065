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
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
      {{- if or (include "gpu-dra.replacesMpsPods" .) (include "gpu-dra.replacesImexPods" .) }}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE, DELETE]}
      {{- end }}
      {{- if include "gpu-dra.goDriverNamespaces" . }}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [DELETE]}
      {{- end }}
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
    - name: keepsMetadata
      expression: >-
        ['annotations', 'ownerReferences', 'finalizers'].all(field,
        variables.after.metadata[?field] == variables.before.metadata[?field])
    - name: othersConditions
      expression: >-
        [variables.before, variables.after].map(node, node.status.?conditions.orValue([]).filter(condition,
        !(condition.type in ['GpuRebootRequired', 'GpuReplacementRequired'])))
  validations:
    - expression: variables.node != ''
      message: the plugin needs a token that is bound to a pod on a node
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'resourceslices' || [variables.before, variables.after].all(slice,
        slice == null || slice.spec.driver in ['gpu.nvidia.com', 'compute-domain.nvidia.com'] &&
        slice.spec.?nodeName.orValue('') == variables.node)
      messageExpression: "'the plugin on ' + variables.node + ' may write only the NVIDIA slices of that node'"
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
    - expression: >-
        request.resource.resource != 'nodes' || request.?subResource.orValue('') == 'status' ||
        variables.after.?spec == variables.before.?spec &&
        ['ownerReferences', 'finalizers'].all(field, variables.after.metadata[?field] == variables.before.metadata[?field]) &&
        [variables.before, variables.after].all(node,
        node.metadata.?annotations.orValue({}).all(key, key in ['gpu.nvidia.com/evict', 'gpu.nvidia.com/imex', 'gpu.nvidia.com/withheld'] ||
          variables.after.metadata.?annotations[?key] == variables.before.metadata.?annotations[?key]) &&
        node.metadata.?labels.orValue({}).all(key, key == 'nvidia.com/gpu.clique' || key.startsWith('gpu.nvidia.com/') ||
          variables.after.metadata.?labels[?key] == variables.before.metadata.?labels[?key] ||
          key == 'resource.nvidia.com/computeDomain' && !variables.after.metadata.?labels[?key].hasValue() ||
          key in ['nvidia.com/gpu.deploy.dcgm', 'nvidia.com/gpu.deploy.dcgm-exporter'] && [variables.before, variables.after].all(side,
          side.metadata.?labels[?key].orValue('') in ['true', 'paused-for-gpu-reset'])))
      message: on its Node the plugin may only set its own labels and annotations, pause DCGM, and remove the Go driver's label
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'nodes' || request.?subResource.orValue('') != 'status' ||
        variables.keepsMetadata && variables.after.metadata.?labels == variables.before.metadata.?labels &&
        [variables.before, variables.after].all(node, node.status.all(field, field in ['capacity', 'allocatable']
        ? node.status[field].all(name, variables.after.status[?field][?name] == variables.before.status[?field][?name] ||
          name.startsWith('nvidia.com/') && variables.before.status[?field][?name].orValue('') == '0' &&
          !variables.after.status[?field][?name].hasValue())
        : field == 'conditions' ? variables.othersConditions[0] == variables.othersConditions[1]
        : variables.after.status[?field] == variables.before.status[?field]))
      message: in a Node's status the plugin may only remove nvidia.com resources that are 0, and set its own conditions
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'pods' ||
        variables.before.spec.?nodeName.orValue('') == variables.node &&
        variables.before.metadata.?ownerReferences.orValue([]).exists(owner,
        owner.name in ['{{ include "gpu-dra.fullname" . }}-mps', '{{ include "gpu-dra.fullname" . }}-imex']) &&
        (request.operation == 'DELETE' || variables.after.spec == variables.before.spec && variables.keepsMetadata &&
        [variables.before, variables.after].all(pod, pod.metadata.labels.all(label, label == 'pod-template-generation' ||
        variables.after.metadata.labels[?label] == variables.before.metadata.labels[?label])))
      messageExpression: "'the plugin on ' + variables.node + ' may only delete the MPS pod or IMEX pod of that node, or label its generation'"
      reason: Forbidden
    - expression: >-
        request.resource.resource != 'deployments' || request.name.startsWith('mps-control-daemon-') &&
        variables.before.spec.template.spec.?nodeName.orValue('') == variables.node
      messageExpression: "'the plugin on ' + variables.node + ' may delete only the MPS Deployments of that node'"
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
