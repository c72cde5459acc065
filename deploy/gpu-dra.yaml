# Made by hack/render-manifests. It goes into the namespace gpu-dra, which must exist.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "gpu-dra-kubelet-plugin"
  namespace: "gpu-dra"
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-dra-kubelet-plugin
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # To write each prepared device's UUID. Kubernetes 1.36 and later ask for the second rule too.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [update]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.nvidia.com]
    verbs: ["associated-node:update"]
  # For its own node's UID and annotations, its clique label, the labels that pause DCGM, and its reports to the controller.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # To say that a GPU needs a reboot or a replacement, and to remove a departed device plugin's nvidia.com/gpu.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # To tell who may read the tenants' names in the metrics.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-dra-kubelet-plugin
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-dra-kubelet-plugin
subjects:
  - kind: ServiceAccount
    name: "gpu-dra-kubelet-plugin"
    namespace: "gpu-dra"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-dra-kubelet-plugin
  namespace: "gpu-dra"
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      gpu-dra-component: kubelet-plugin
  updateStrategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpu-dra
        app.kubernetes.io/name: gpu-dra
        app.kubernetes.io/version: 0.1.0
        gpu-dra-component: kubelet-plugin
    spec:
      serviceAccountName: "gpu-dra-kubelet-plugin"
      # Longer than the 45 s that the kubelet gives a prepare, so that one under way can finish.
      terminationGracePeriodSeconds: 50
      # NVML shows only the processes of its caller's PID namespace. Usage, hand-overs and changes to a GPU need them all.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      containers:
        - name: gpus
          image: "gpu-dra:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [plugin]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: CDI_FORMAT
              value: "json"
            - name: CDI_ROOT
              value: "/var/run/cdi"
            - name: DRIVER_ROOT_CTR_PATH
              value: "/driver-root"
            - name: GPU_CLIQUE_LABEL_ENABLED
              value: "false"
            - name: HEALTHCHECK_PORT
              value: "51516"
            - name: HTTPS_ENDPOINT
              value: ":8443"
            - name: HTTP_ENDPOINT
              value: ":8080"
            - name: KUBELET_PLUGINS_DIRECTORY_PATH
              value: "/var/lib/kubelet/plugins"
            - name: KUBELET_REGISTRAR_DIRECTORY_PATH
              value: "/var/lib/kubelet/plugins_registry"
            - name: LOG_VERBOSITY
              value: "4"
            - name: MAX_FAULTY_GPUS
              value: "2"
            - name: MAX_RESETS
              value: "3"
            - name: METRICS_PATH
              value: "/metrics"
            - name: MIG_LAYOUT_MODE
              value: "verify"
            - name: NVIDIA_DRIVER_ROOT
              value: "/"
            - name: NVIDIA_VISIBLE_DEVICES
              value: "void"
            - name: REBOOT_SENTINEL
              value: "/run/gpu-dra/reboot-required"
            - name: REMOVE_DEVICE_PLUGIN_RESOURCES
              value: "true"
            - name: UNHEALTHY_XIDS
              value: "46,48,62,64,74,79,95,110,119,120,136,140,143,155,156,158"
            - name: VOLUME_ROOT
              value: "/var/lib/gpu-dra"
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: metrics-tls, containerPort: 8443}
          startupProbe:
            grpc: {port: 51516, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            grpc: {port: 51516, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
          readinessProbe:
            grpc: {port: 51516, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 10
          volumeMounts:
            # The kubelet and the runtime are told the next paths, so each is the same as on the host.
            - {name: registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: state, mountPath: "/var/lib/kubelet/plugins/gpu.nvidia.com"}
            # Bidirectional, so that the plugin can lift a noexec for the host.
            - {name: volumes, mountPath: "/var/lib/gpu-dra", mountPropagation: Bidirectional}
            - {name: cdi, mountPath: /var/run/cdi}
            # A reboot empties the host's /run, and so removes the reboot sentinel.
            - {name: run, mountPath: /run/gpu-dra}
            - name: driver-root
              mountPath: /driver-root
              mountPropagation: HostToContainer
              readOnly: true
            # Shows the host's mount flags, processes and kubelet state. Its /dev, a mount of its own, stays writable for /dev/char.
            - {name: host-root, mountPath: /host-root, mountPropagation: HostToContainer, readOnly: true}
      volumes:
        - name: cdi
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
        - name: driver-root
          hostPath: {path: "/", type: DirectoryOrCreate}
        - name: host-root
          hostPath: {path: "/", type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}
        - name: run
          hostPath: {path: "/run/gpu-dra", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/kubelet/plugins/gpu.nvidia.com", type: DirectoryOrCreate}
        - name: volumes
          hostPath: {path: "/var/lib/gpu-dra", type: DirectoryOrCreate}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vfio.gpu.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'vfio'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.5gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-1g.5gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.5gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.5gb.me.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-1g.5gb.me
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.5gb+me'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.10gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-1g.10gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.10gb.me.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-1g.10gb.me
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.10gb+me'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 1g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-1g.20gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '1g.20gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 2g.10gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-2g.10gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.10gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 2g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-2g.20gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '2g.20gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 3g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-3g.20gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.20gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 3g.40gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-3g.40gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 4g.20gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-4g.20gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.20gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 4g.40gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-4g.40gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '4g.40gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 7g.40gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-7g.40gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.40gb'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: 7g.80gb.mig.nvidia.com
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  extendedResourceName: nvidia.com/mig-7g.80gb
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig' && device.attributes['gpu.nvidia.com'].profile == '7g.80gb'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-own-node
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: is-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:gpu-dra:gpu-dra-kubelet-plugin'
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
        node.metadata.?annotations.orValue({}).all(key, key in ['gpu.nvidia.com/evict', 'gpu.nvidia.com/imex'] ||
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
        owner.name in ['gpu-dra-mps', 'gpu-dra-imex']) &&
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
kind: ValidatingAdmissionPolicy
metadata:
  labels:
    app.kubernetes.io/instance: gpu-dra
    app.kubernetes.io/name: gpu-dra
    app.kubernetes.io/version: 0.1.0
  name: gpu-dra-uninstall
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [DELETE]}
  matchConditions:
    - name: is-the-hook
      expression: request.userInfo.username == 'system:serviceaccount:gpu-dra:gpu-dra-uninstall'
  validations:
    - expression: oldObject.spec.driver == 'gpu.nvidia.com' && !has(oldObject.spec.nodeName)
      message: the uninstall may delete only the IMEX pools of gpu.nvidia.com
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-own-node
  labels:
    app.kubernetes.io/name: "gpu-dra"
    app.kubernetes.io/instance: "gpu-dra"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: gpu-dra-own-node
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  labels:
    app.kubernetes.io/instance: gpu-dra
    app.kubernetes.io/name: gpu-dra
    app.kubernetes.io/version: 0.1.0
  name: gpu-dra-uninstall
spec:
  policyName: gpu-dra-uninstall
  validationActions: [Deny]
