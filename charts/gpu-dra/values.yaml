# A value that the Go driver's chart has too keeps its name and its meaning.

# Where the host has the NVIDIA driver: /run/nvidia/driver with the GPU Operator,
# /home/kubernetes/bin/nvidia on GKE.
nvidiaDriverRoot: /
# The host directory that holds the driver's `dev`. By default the driver's root if it has one, else /.
nvidiaDevRoot: ""
# More directories inside the driver's root to search for its files.
driverSearchPath: []
# Host daemons whose sockets containers get: persistenced, fabricmanager.
hostSockets: []
# Kernel modules whose device nodes containers get too: gdrcopy, and gds for GPUDirect Storage.
extraDeviceNodes: []

# How the GPUs are to be partitioned. The node annotation gpu.nvidia.com/mig-layout overrides `layout`.
# For partitions on demand, set featureGates.DynamicMIG instead.
mig:
  # One size for all GPUs, as many as fit:   1g.10gb
  # Or a list for each, by minor or UUID:    {"0": [3g.40gb, 1g.10gb*4], "1": none}
  layout:
  # verify reports a GPU that differs. apply replaces its partitions, once it is idle.
  mode: verify

# Lets claims from any namespace share a device, with the scheduler counting: `memory`, a number of
# shares, or `unlimited`. The cluster needs the feature gate DRAConsumableCapacity.
# With featureGates.DynamicMIG, a GPU that can be partitioned is shared only from Kubernetes 1.36.2 on.
# On 1.34 the slices begin with devices of the type `placeholder`, which can't be allocated.
consumableShares: ""

# Time-slicing needs no value. MPS needs a second DaemonSet, on the plugin's nodes, for its control daemons.
# After an upgrade, each of those pods is replaced once its node has no MPS claim.
mps:
  # featureGates.MPSSupport=true means the same.
  enabled: false
  # Runs each claim that has part of a device under MPS, with limits from its share:
  # "off", single-user (clients with another user ID wait) or multi-user (driver 570 or later).
  forShares: "off"
  # Lets claims of different namespaces have one daemon. They then have one /dev/shm too, and can read each
  # other's data there. forShares needs it.
  shareAcrossNamespaces: false
  # If empty, it requests 10m of CPU and 128Mi. NVIDIA's daemons and servers count towards this pod.
  resources: {}

# For pods that ask for nvidia.com/gpu or nvidia.com/mig-<profile>, as they did with the device plugin.
# It takes effect where the cluster has the feature gate DRAExtendedResource.
extendedResources:
  enabled: true
  # Each gets a class <profile>.mig.nvidia.com. These are the A100's and the H100's; `nvidia-smi mig -lgip` lists a card's.
  migProfiles: [1g.5gb, 1g.5gb+me, 1g.10gb, 1g.10gb+me, 1g.20gb, 2g.10gb, 2g.20gb, 3g.20gb, 3g.40gb, 4g.20gb, 4g.40gb, 7g.40gb, 7g.80gb]

# featureGates.NVMLDeviceHealthCheck=false turns health checks off.
health:
  # The XIDs that take a device off offer. Any other only raises an Event, unless the driver then asks for
  # a reset. Without a list these defaults hold, and `none` turns both off.
  xids: [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158]

# IMEX channels for multi-node NVLink jobs: the controller, the class imex.nvidia.com and the nodes' clique labels.
imex:
  enabled: false

# What happens when a container opens a GPU, MIG capability or IMEX channel that it has not claimed.
enforcement:
  # "off", audit (it is reported) or enforce (it is denied and reported).
  mode: "off"
  # Their pods may open every device: for monitoring and driver pods. This chart's own are exempt anyway.
  exemptNamespaces: []

# Keeps each plugin pod to its own node's ResourceSlices, claims and Node, which RBAC can't do. Without it the
# plugin gets no right to replace MPS pods or to finish a migration.
admissionPolicy:
  enabled: true

# Where the Go driver has its MPS Deployments, each of which is deleted after its claim. Helm finds them
# by itself, but `helm template` can't.
goDriverNamespace: ""

uninstall:
  # How long the nodes have to clean up. Keep it below Helm's --timeout.
  timeoutSeconds: 120

# Objects for the Prometheus Operator, whose CRDs must be installed.
prometheus:
  podMonitor:
    enabled: false
    interval: 30s
  # Alerts. They expect the PodMonitor's labels `job` and `node`.
  rules:
    enabled: false
  # For both, so that your Prometheus selects them.
  labels: {}

# `helm test` claims one device of this class, and runs nvidia-smi on it.
test:
  deviceClassName: gpu.nvidia.com
  # Any image with glibc. Defaults to the driver's.
  image: ""

# Simulated GPUs, to try the driver. A node that has a real NVIDIA driver is refused.
simulation:
  enabled: false
  # a100, h100, gb200, l4 or a30.
  profile: h100
  gpus: 8
  # Which GPUs NVLink joins: none, pairs or all. By default, as the card is sold.
  nvlink: ""
  # The Dockerfile's `simulator` target. The tag defaults to that of the driver's image.
  image:
    repository: gpu-dra-sim
    tag: ""

image:
  repository: gpu-dra
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
selectorLabelsOverride: {}

serviceAccount:
  create: true
  name: ""
  annotations: {}

featureGates: {}
# 5 adds the driver's debug lines, and 7 those of its libraries.
logVerbosity: 4

kubeletPlugin:
  # k0s has /var/lib/k0s/kubelet, and MicroK8s /var/snap/microk8s/common/var/lib/kubelet.
  kubeletRootDirectoryPath: /var/lib/kubelet
  # These two default to plugins_registry and plugins in the kubelet's root.
  kubeletRegistrarDirectoryPath: ""
  kubeletPluginsDirectoryPath: ""
  # For the library volumes and the hook. Pods in user namespaces must be able
  # to reach it, which they can't inside the kubelet's directory.
  volumeDirectoryPath: /var/lib/gpu-dra
  cdiDirectoryPath: /var/run/cdi
  # json or yaml.
  cdiFormat: json
  # Offers also the GPUs that a live device plugin hands out. Two pods may then get the same one.
  ignoreDevicePlugins: false
  # Prepares claims even if containerd says that CDI is off. If it is, pods start without their GPUs.
  skipCdiCheck: false
  # They put the pod in the host's PID namespace, to tell each pod's use of a shared GPU.
  metrics:
    enabled: true
    gpuHttpEndpoint: ":8080"
    metricsPath: /metrics
    # Only this port has the labels namespace, claim and pod, for a token that may get nodes/metrics.
    tlsPort: 8443
    # A Secret with tls.crt, tls.key and ca.crt, for the name <the chart's full name>-metrics. Without one, each
    # plugin signs its own certificate.
    tlsSecret: ""
    # Shows those labels to any pod instead, for scrapers that can't authenticate.
    anonymousTenantLabels: false

  # The plugin runs on every Linux node, and offers nothing where it finds no driver.
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  priorityClassName: system-node-critical
  podAnnotations: {}
  podSecurityContext: {}
  # Replaces a pod that serves GPUs even by one that finds no driver, and lets maxUnavailable stop the old pod first.
  forceRollout: false
  # The new pod registers before the old one stops, so the node is never without a plugin. A maxUnavailable
  # becomes a maxSurge of that size.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0

  containers:
    gpus:
      env: []
      # If empty, it requests 50m of CPU and 128Mi. docs/performance.md has the reasons.
      resources: {}
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      # -1 turns the probes off, and with them the halt of a bad rollout.
      healthcheckPort: 51516

# Installed with imex.enabled.
controller:
  # More than one turns leader election on.
  replicas: 1
  leaderElection:
    enabled: false
  # How long a pool outlasts its last node and its last claim.
  poolLingerSeconds: 60
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podSecurityContext: {}
  # If empty, it requests 10m of CPU and 64Mi.
  resources: {}
