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
  name: gpu-dra-configs
spec:
  # If the CEL fails, the plugin still checks the config.
  failurePolicy: Ignore
  matchConstraints:
    # A claim's or a template's spec never changes, so an old one can always be updated and deleted.
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates], operations: [CREATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [deviceclasses], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: has-new-configs
      expression: request.operation == 'CREATE' || dyn(object).spec.?config != dyn(oldObject).spec.?config
  variables:
    - name: place
      expression: >-
        {'resourceclaims': 'spec.devices', 'resourceclaimtemplates': 'spec.spec.devices', 'deviceclasses': 'spec'}[request.resource.resource]
    - name: configs
      expression: >-
        [dyn(object).?spec.?devices.?config, dyn(object).?spec.?spec.?devices.?config, dyn(object).?spec.?config].filter(found,
        found.hasValue()).map(found, found.value())[?0].orValue([])
    - name: mistakes
      expression: |-
        variables.configs.transformList(index, config, [config.?opaque.?parameters.orValue(null)].map(p,
        config.?opaque.?driver.orValue('') == 'gpu.nvidia.com' ? (
        p.?kind.orValue(null) == 'GpuConfig' ?
          (type(p) != map ? ['parameters must be an object'] :
          p.filter(key, !(key in ["apiVersion","kind","lockedClocks","powerLimitWatts","sharing"]) && p[key] != null).map(key,
          'parameters.' + key + ' is an unknown field; use apiVersion, kind, lockedClocks, powerLimitWatts or sharing') +
          (p.?apiVersion.orValue(null) == null ? ['parameters.apiVersion is missing, but must be resource.nvidia.com/v1beta1'] :
          (type(p.apiVersion) == string && p.apiVersion in ["resource.nvidia.com/v1beta1"] ? [] : ['parameters.apiVersion must be resource.nvidia.com/v1beta1'])) +
          (p.?lockedClocks.orValue(null) == null ? [] :
          (type(p.lockedClocks) != map ? ['parameters.lockedClocks must be an object'] :
          p.lockedClocks.filter(key, !(key in ["graphicsMHz","memoryMHz"]) && p.lockedClocks[key] != null).map(key,
          'parameters.lockedClocks.' + key + ' is an unknown field; use graphicsMHz or memoryMHz') +
          (p.lockedClocks.?graphicsMHz.orValue(null) == null ? [] :
          (type(p.lockedClocks.graphicsMHz) != map ? ((type(p.lockedClocks.graphicsMHz) == int || type(p.lockedClocks.graphicsMHz) == double) && double(p.lockedClocks.graphicsMHz) >= 1.0 && double(p.lockedClocks.graphicsMHz) <= 100000.0 && double(int(p.lockedClocks.graphicsMHz)) == double(p.lockedClocks.graphicsMHz) ? [] : ['parameters.lockedClocks.graphicsMHz must be a whole number from 1 to 100000, without a unit or quotes']) :
          p.lockedClocks.graphicsMHz.filter(key, !(key in ["max","min"]) && p.lockedClocks.graphicsMHz[key] != null).map(key,
          'parameters.lockedClocks.graphicsMHz.' + key + ' is an unknown field; use max or min') +
          (p.lockedClocks.graphicsMHz.?max.orValue(null) == null ? ['parameters.lockedClocks.graphicsMHz.max is missing, but must be a whole number from 1 to 100000, without a unit or quotes'] :
          ((type(p.lockedClocks.graphicsMHz.max) == int || type(p.lockedClocks.graphicsMHz.max) == double) && double(p.lockedClocks.graphicsMHz.max) >= 1.0 && double(p.lockedClocks.graphicsMHz.max) <= 100000.0 && double(int(p.lockedClocks.graphicsMHz.max)) == double(p.lockedClocks.graphicsMHz.max) ? [] : ['parameters.lockedClocks.graphicsMHz.max must be a whole number from 1 to 100000, without a unit or quotes'])) +
          (p.lockedClocks.graphicsMHz.?min.orValue(null) == null ? ['parameters.lockedClocks.graphicsMHz.min is missing, but must be a whole number from 1 to 100000, without a unit or quotes'] :
          ((type(p.lockedClocks.graphicsMHz.min) == int || type(p.lockedClocks.graphicsMHz.min) == double) && double(p.lockedClocks.graphicsMHz.min) >= 1.0 && double(p.lockedClocks.graphicsMHz.min) <= 100000.0 && double(int(p.lockedClocks.graphicsMHz.min)) == double(p.lockedClocks.graphicsMHz.min) ? [] : ['parameters.lockedClocks.graphicsMHz.min must be a whole number from 1 to 100000, without a unit or quotes'])) +
          (['min', 'max'].exists(end, type(p.lockedClocks.graphicsMHz[?end].orValue(null)) != int && type(p.lockedClocks.graphicsMHz[?end].orValue(null)) != double) || double(p.lockedClocks.graphicsMHz.min) <= double(p.lockedClocks.graphicsMHz.max) ? [] : ['parameters.lockedClocks.graphicsMHz has a min above its max; swap them']))) +
          (p.lockedClocks.?memoryMHz.orValue(null) == null ? [] :
          (type(p.lockedClocks.memoryMHz) != map ? ((type(p.lockedClocks.memoryMHz) == int || type(p.lockedClocks.memoryMHz) == double) && double(p.lockedClocks.memoryMHz) >= 1.0 && double(p.lockedClocks.memoryMHz) <= 100000.0 && double(int(p.lockedClocks.memoryMHz)) == double(p.lockedClocks.memoryMHz) ? [] : ['parameters.lockedClocks.memoryMHz must be a whole number from 1 to 100000, without a unit or quotes']) :
          p.lockedClocks.memoryMHz.filter(key, !(key in ["max","min"]) && p.lockedClocks.memoryMHz[key] != null).map(key,
          'parameters.lockedClocks.memoryMHz.' + key + ' is an unknown field; use max or min') +
          (p.lockedClocks.memoryMHz.?max.orValue(null) == null ? ['parameters.lockedClocks.memoryMHz.max is missing, but must be a whole number from 1 to 100000, without a unit or quotes'] :
          ((type(p.lockedClocks.memoryMHz.max) == int || type(p.lockedClocks.memoryMHz.max) == double) && double(p.lockedClocks.memoryMHz.max) >= 1.0 && double(p.lockedClocks.memoryMHz.max) <= 100000.0 && double(int(p.lockedClocks.memoryMHz.max)) == double(p.lockedClocks.memoryMHz.max) ? [] : ['parameters.lockedClocks.memoryMHz.max must be a whole number from 1 to 100000, without a unit or quotes'])) +
          (p.lockedClocks.memoryMHz.?min.orValue(null) == null ? ['parameters.lockedClocks.memoryMHz.min is missing, but must be a whole number from 1 to 100000, without a unit or quotes'] :
          ((type(p.lockedClocks.memoryMHz.min) == int || type(p.lockedClocks.memoryMHz.min) == double) && double(p.lockedClocks.memoryMHz.min) >= 1.0 && double(p.lockedClocks.memoryMHz.min) <= 100000.0 && double(int(p.lockedClocks.memoryMHz.min)) == double(p.lockedClocks.memoryMHz.min) ? [] : ['parameters.lockedClocks.memoryMHz.min must be a whole number from 1 to 100000, without a unit or quotes'])) +
          (['min', 'max'].exists(end, type(p.lockedClocks.memoryMHz[?end].orValue(null)) != int && type(p.lockedClocks.memoryMHz[?end].orValue(null)) != double) || double(p.lockedClocks.memoryMHz.min) <= double(p.lockedClocks.memoryMHz.max) ? [] : ['parameters.lockedClocks.memoryMHz has a min above its max; swap them']))))) +
          (p.?powerLimitWatts.orValue(null) == null ? [] :
          ((type(p.powerLimitWatts) == int || type(p.powerLimitWatts) == double) && double(p.powerLimitWatts) >= 1.0 && double(p.powerLimitWatts) <= 10000.0 && double(int(p.powerLimitWatts)) == double(p.powerLimitWatts) ? [] : ['parameters.powerLimitWatts must be a whole number from 1 to 10000, without a unit or quotes'])) +
          (p.?sharing.orValue(null) == null ? [] :
          (type(p.sharing) != map ? ['parameters.sharing must be an object'] :
          p.sharing.filter(key, !(key in ["mpsConfig","strategy","timeSlicingConfig"]) && p.sharing[key] != null).map(key,
          'parameters.sharing.' + key + ' is an unknown field; use mpsConfig, strategy or timeSlicingConfig') +
          (p.sharing.?mpsConfig.orValue(null) == null ? [] :
          (type(p.sharing.mpsConfig) != map ? ['parameters.sharing.mpsConfig must be an object'] :
          p.sharing.mpsConfig.filter(key, !(key in ["defaultActiveThreadPercentage","defaultPerDevicePinnedMemoryLimit","defaultPinnedDeviceMemoryLimit","multiUser"]) && p.sharing.mpsConfig[key] != null).map(key,
          'parameters.sharing.mpsConfig.' + key + ' is an unknown field; use defaultActiveThreadPercentage, defaultPerDevicePinnedMemoryLimit, defaultPinnedDeviceMemoryLimit or multiUser') +
          (p.sharing.mpsConfig.?defaultActiveThreadPercentage.orValue(null) == null ? [] :
          ((type(p.sharing.mpsConfig.defaultActiveThreadPercentage) == int || type(p.sharing.mpsConfig.defaultActiveThreadPercentage) == double) && double(p.sharing.mpsConfig.defaultActiveThreadPercentage) >= 0.0 && double(p.sharing.mpsConfig.defaultActiveThreadPercentage) <= 100.0 && double(int(p.sharing.mpsConfig.defaultActiveThreadPercentage)) == double(p.sharing.mpsConfig.defaultActiveThreadPercentage) ? [] : ['parameters.sharing.mpsConfig.defaultActiveThreadPercentage must be a whole number from 0 to 100, without a unit or quotes'])) +
          (p.sharing.mpsConfig.?defaultPerDevicePinnedMemoryLimit.orValue(null) == null ? [] :
          (type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit) != map ? ['parameters.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit must be an object'] : p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.filter(key, p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key] != null && !key.matches('^((GPU|MIG)-[!-~]{1,64}|[+]?[0-9]+)$')).map(key,
          'parameters.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.' + key + ' names no device; a key must be an index, or a UUID that starts with GPU- or MIG-') +
          p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.filter(key, p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key] != null && !((type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]) == string || type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]) == int || type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]) == double) && isQuantity(string(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]).trim()) && quantity(string(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]).trim()).isGreaterThan(quantity('1048575')))).map(key,
          'parameters.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.' + key + ' must be a quantity of at least 1Mi, such as 10Gi'))) +
          (p.sharing.mpsConfig.?defaultPinnedDeviceMemoryLimit.orValue(null) == null ? [] :
          ((type(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit) == string || type(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit) == int || type(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit) == double) && isQuantity(string(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit).trim()) && quantity(string(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit).trim()).isGreaterThan(quantity('1048575')) ? [] : ['parameters.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit must be a quantity of at least 1Mi, such as 10Gi'])) +
          (p.sharing.mpsConfig.?multiUser.orValue(null) == null ? [] :
          (type(p.sharing.mpsConfig.multiUser) == bool ? [] : ['parameters.sharing.mpsConfig.multiUser must be true or false'])))) +
          (p.sharing.?strategy.orValue(null) == null ? ['parameters.sharing.strategy is missing, but must be TimeSlicing or MPS'] :
          (type(p.sharing.strategy) == string && p.sharing.strategy in ["TimeSlicing","MPS"] ? [] : ['parameters.sharing.strategy must be TimeSlicing or MPS'])) +
          (p.sharing.?timeSlicingConfig.orValue(null) == null ? [] :
          (type(p.sharing.timeSlicingConfig) != map ? ['parameters.sharing.timeSlicingConfig must be an object'] :
          p.sharing.timeSlicingConfig.filter(key, !(key in ["interval"]) && p.sharing.timeSlicingConfig[key] != null).map(key,
          'parameters.sharing.timeSlicingConfig.' + key + ' is an unknown field; use interval') +
          (p.sharing.timeSlicingConfig.?interval.orValue(null) == null ? [] :
          (type(p.sharing.timeSlicingConfig.interval) == string && p.sharing.timeSlicingConfig.interval in ["Default","Short","Medium","Long"] ? [] : ['parameters.sharing.timeSlicingConfig.interval must be Default, Short, Medium or Long'])))) +
          (p.sharing.?strategy.orValue(null) != 'TimeSlicing' || p.sharing.?mpsConfig.orValue(null) == null ? [] : ['parameters.sharing.mpsConfig does not go with the strategy TimeSlicing; remove it, or change the strategy']) +
          (p.sharing.?strategy.orValue(null) != 'MPS' || p.sharing.?timeSlicingConfig.orValue(null) == null ? [] : ['parameters.sharing.timeSlicingConfig does not go with the strategy MPS; remove it, or change the strategy'])))) :
        p.?kind.orValue(null) == 'ImexChannelConfig' ?
          (type(p) != map ? ['parameters must be an object'] :
          p.filter(key, !(key in ["apiVersion","kind"]) && p[key] != null).map(key,
          'parameters.' + key + ' is an unknown field; use apiVersion or kind') +
          (p.?apiVersion.orValue(null) == null ? ['parameters.apiVersion is missing, but must be resource.nvidia.com/v1beta1 or gpu.nvidia.com/v1alpha1'] :
          (type(p.apiVersion) == string && p.apiVersion in ["resource.nvidia.com/v1beta1","gpu.nvidia.com/v1alpha1"] ? [] : ['parameters.apiVersion must be resource.nvidia.com/v1beta1 or gpu.nvidia.com/v1alpha1']))) :
        p.?kind.orValue(null) == 'MigDeviceConfig' ?
          (type(p) != map ? ['parameters must be an object'] :
          p.filter(key, !(key in ["apiVersion","kind","sharing"]) && p[key] != null).map(key,
          'parameters.' + key + ' is an unknown field; use apiVersion, kind or sharing') +
          (p.?apiVersion.orValue(null) == null ? ['parameters.apiVersion is missing, but must be resource.nvidia.com/v1beta1'] :
          (type(p.apiVersion) == string && p.apiVersion in ["resource.nvidia.com/v1beta1"] ? [] : ['parameters.apiVersion must be resource.nvidia.com/v1beta1'])) +
          (p.?sharing.orValue(null) == null ? [] :
          (type(p.sharing) != map ? ['parameters.sharing must be an object'] :
          p.sharing.filter(key, !(key in ["mpsConfig","strategy"]) && p.sharing[key] != null).map(key,
          'parameters.sharing.' + key + ' is an unknown field; use mpsConfig or strategy') +
          (p.sharing.?mpsConfig.orValue(null) == null ? [] :
          (type(p.sharing.mpsConfig) != map ? ['parameters.sharing.mpsConfig must be an object'] :
          p.sharing.mpsConfig.filter(key, !(key in ["defaultActiveThreadPercentage","defaultPerDevicePinnedMemoryLimit","defaultPinnedDeviceMemoryLimit","multiUser"]) && p.sharing.mpsConfig[key] != null).map(key,
          'parameters.sharing.mpsConfig.' + key + ' is an unknown field; use defaultActiveThreadPercentage, defaultPerDevicePinnedMemoryLimit, defaultPinnedDeviceMemoryLimit or multiUser') +
          (p.sharing.mpsConfig.?defaultActiveThreadPercentage.orValue(null) == null ? [] :
          ((type(p.sharing.mpsConfig.defaultActiveThreadPercentage) == int || type(p.sharing.mpsConfig.defaultActiveThreadPercentage) == double) && double(p.sharing.mpsConfig.defaultActiveThreadPercentage) >= 0.0 && double(p.sharing.mpsConfig.defaultActiveThreadPercentage) <= 100.0 && double(int(p.sharing.mpsConfig.defaultActiveThreadPercentage)) == double(p.sharing.mpsConfig.defaultActiveThreadPercentage) ? [] : ['parameters.sharing.mpsConfig.defaultActiveThreadPercentage must be a whole number from 0 to 100, without a unit or quotes'])) +
          (p.sharing.mpsConfig.?defaultPerDevicePinnedMemoryLimit.orValue(null) == null ? [] :
          (type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit) != map ? ['parameters.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit must be an object'] : p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.filter(key, p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key] != null && !key.matches('^((GPU|MIG)-[!-~]{1,64}|[+]?[0-9]+)$')).map(key,
          'parameters.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.' + key + ' names no device; a key must be an index, or a UUID that starts with GPU- or MIG-') +
          p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.filter(key, p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key] != null && !((type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]) == string || type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]) == int || type(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]) == double) && isQuantity(string(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]).trim()) && quantity(string(p.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[key]).trim()).isGreaterThan(quantity('1048575')))).map(key,
          'parameters.sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.' + key + ' must be a quantity of at least 1Mi, such as 10Gi'))) +
          (p.sharing.mpsConfig.?defaultPinnedDeviceMemoryLimit.orValue(null) == null ? [] :
          ((type(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit) == string || type(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit) == int || type(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit) == double) && isQuantity(string(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit).trim()) && quantity(string(p.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit).trim()).isGreaterThan(quantity('1048575')) ? [] : ['parameters.sharing.mpsConfig.defaultPinnedDeviceMemoryLimit must be a quantity of at least 1Mi, such as 10Gi'])) +
          (p.sharing.mpsConfig.?multiUser.orValue(null) == null ? [] :
          (type(p.sharing.mpsConfig.multiUser) == bool ? [] : ['parameters.sharing.mpsConfig.multiUser must be true or false'])))) +
          (p.sharing.?strategy.orValue(null) == null ? ['parameters.sharing.strategy is missing, but must be TimeSlicing or MPS'] :
          (type(p.sharing.strategy) == string && p.sharing.strategy in ["TimeSlicing","MPS"] ? [] : ['parameters.sharing.strategy must be TimeSlicing or MPS'])) +
          (p.sharing.?strategy.orValue(null) != 'TimeSlicing' || p.sharing.?mpsConfig.orValue(null) == null ? [] : ['parameters.sharing.mpsConfig does not go with the strategy TimeSlicing; remove it, or change the strategy'])))) :
        p.?kind.orValue(null) == 'VfioDeviceConfig' ?
          (type(p) != map ? ['parameters must be an object'] :
          p.filter(key, !(key in ["apiVersion","iommu","kind"]) && p[key] != null).map(key,
          'parameters.' + key + ' is an unknown field; use apiVersion, iommu or kind') +
          (p.?apiVersion.orValue(null) == null ? ['parameters.apiVersion is missing, but must be resource.nvidia.com/v1beta1'] :
          (type(p.apiVersion) == string && p.apiVersion in ["resource.nvidia.com/v1beta1"] ? [] : ['parameters.apiVersion must be resource.nvidia.com/v1beta1'])) +
          (p.?iommu.orValue(null) == null ? [] :
          (type(p.iommu) != map ? ['parameters.iommu must be an object'] :
          p.iommu.filter(key, !(key in ["backendPolicy","enableAPIDevice"]) && p.iommu[key] != null).map(key,
          'parameters.iommu.' + key + ' is an unknown field; use backendPolicy or enableAPIDevice') +
          (p.iommu.?backendPolicy.orValue(null) == null ? [] :
          (type(p.iommu.backendPolicy) == string && p.iommu.backendPolicy in ["LegacyOnly","PreferIommuFD",""] ? [] : ['parameters.iommu.backendPolicy must be LegacyOnly or PreferIommuFD'])) +
          (p.iommu.?enableAPIDevice.orValue(null) == null ? [] :
          (type(p.iommu.enableAPIDevice) == bool ? [] : ['parameters.iommu.enableAPIDevice must be true or false']))))) :
        ['parameters.kind must be GpuConfig, ImexChannelConfig, MigDeviceConfig or VfioDeviceConfig']) :
        [])[0].map(mistake, variables.place + '.config[' + string(index) + '].opaque.' + mistake).join('. ')).filter(text, text != '').join('. ')
  validations:
    - expression: variables.mistakes == ''
      messageExpression: "variables.mistakes.size() > 1000 ? variables.mistakes.substring(0, 1000) + '...' : variables.mistakes"
      message: a config is invalid; `kubectl gpu-dra validate` names the field
      reason: Invalid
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
  name: gpu-dra-configs
spec:
  policyName: gpu-dra-configs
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
