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
  # For its own node's UID, annotations and clique label.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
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
            - name: HTTP_ENDPOINT
              value: ":8080"
            - name: KUBELET_PLUGINS_DIRECTORY_PATH
              value: "/var/lib/kubelet/plugins"
            - name: KUBELET_REGISTRAR_DIRECTORY_PATH
              value: "/var/lib/kubelet/plugins_registry"
            - name: LOG_VERBOSITY
              value: "4"
            - name: METRICS_PATH
              value: "/metrics"
            - name: MIG_LAYOUT_MODE
              value: "verify"
            - name: NVIDIA_DRIVER_ROOT
              value: "/"
            - name: NVIDIA_VISIBLE_DEVICES
              value: "void"
            - name: UNHEALTHY_XIDS
              value: "48,64,74,79,95,119,120,140"
            - name: VOLUME_ROOT
              value: "/var/lib/gpu-dra"
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: metrics, containerPort: 8080}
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
            # The kubelet and the runtime are told these three paths, so each is the same as on the host.
            - {name: registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: state, mountPath: "/var/lib/kubelet/plugins/gpu.nvidia.com"}
            # Bidirectional, so that the plugin can lift a noexec for the host.
            - {name: volumes, mountPath: "/var/lib/gpu-dra", mountPropagation: Bidirectional}
            - {name: cdi, mountPath: /var/run/cdi}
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
