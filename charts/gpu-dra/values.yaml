# Values that also exist in the Go driver's chart have the same name and meaning here.

# The host directory under which the NVIDIA driver is installed. Use /run/nvidia/driver with the GPU Operator,
# and /home/kubernetes/bin/nvidia on GKE.
nvidiaDriverRoot: /
# The host directory that contains the driver's `dev`. Defaults to the driver root if it has a `dev`, else to /.
nvidiaDevRoot: ""
# More directories inside the driver root to search for the driver's files.
driverSearchPath: []
# Host daemons whose sockets containers get: persistenced, fabricmanager. Every GPU pod can then command the daemon.
hostSockets: []
# Kernel modules whose device nodes containers also get: gdrcopy, and gds for GPUDirect Storage.
extraDeviceNodes: []
# Uses only the GPUs whose device nodes exist, for nodes that share one machine, as with nvkind.
maskNvidiaDriverParams: false

# The declared MIG layout. The node annotation gpu.nvidia.com/mig-layout overrides `layout` on a node.
# To create partitions on demand instead, set featureGates.DynamicMIG.
mig:
  # One profile for all GPUs, as many times as it fits:   1g.10gb
  # Or a list for each GPU, by minor, name, UUID or PCI address:   {"0": [3g.40gb, 1g.10gb*4], "1": none}
  layout:
  # `verify` reports a GPU that differs from the layout. `apply` repartitions the GPU once it is idle.
  mode: verify
  # With featureGates.DynamicMIG, the only profiles to offer. Fewer profiles mean smaller slices and a faster scheduler.
  profiles: []

# Lets claims from any namespace share a device. The value says what the scheduler counts: `memory`, a number of
# shares, or `unlimited`. The cluster needs the feature gate DRAConsumableCapacity.
# With featureGates.DynamicMIG, a GPU that can be partitioned is shared only on Kubernetes 1.36.2 and later.
# On Kubernetes 1.34, the ResourceSlices begin with devices of the type `placeholder`, which cannot be allocated.
consumableShares: ""
# Has the NVIDIA driver enforce each share's memory. This needs driver 615 and cgroup v2, and has not run on a real GPU.
hardMemoryLimits: false

# MPS adds a second DaemonSet on the plugin's nodes, which runs the control daemons. Time-slicing needs no value.
# After an upgrade, the plugin replaces a node's MPS pod once the node has no MPS claim.
mps:
  # featureGates.MPSSupport=true has the same effect.
  enabled: false
  # Runs each claim that has a fraction of a device under MPS, with limits that match the fraction:
  # "off", single-user (clients with another user ID wait) or multi-user (needs driver 570 or later).
  forShares: "off"
  # Lets claims from different namespaces share an MPS daemon. The claims then share /dev/shm too, and can read
  # each other's data there. forShares requires this value.
  shareAcrossNamespaces: false
  # If empty, the MPS pod requests 10m of CPU and 128Mi. NVIDIA's MPS daemons and servers run in this pod.
  resources: {}

# Serves pods that request nvidia.com/gpu or nvidia.com/mig-<profile>, as with the device plugin.
# This works only if the cluster has the feature gate DRAExtendedResource.
extendedResources:
  enabled: true
  # Each profile gets the DeviceClass <profile>.mig.nvidia.com. The defaults cover the A100 and the H100.
  # `nvidia-smi mig -lgip` lists a card's profiles.
  migProfiles: [1g.5gb, 1g.5gb+me, 1g.10gb, 1g.10gb+me, 1g.20gb, 2g.10gb, 2g.20gb, 3g.20gb, 3g.40gb, 4g.20gb, 4g.40gb, 7g.40gb, 7g.80gb]

# featureGates.NVMLDeviceHealthCheck=false turns health checks off.
health:
  # The XIDs that make a device unschedulable. Any other XID only raises an Event, unless the NVIDIA driver then asks
  # for a reset. A blank value selects these defaults. `none` ignores all XIDs and the driver's reset requests.
  xids: [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158]

# What the plugin does about a GPU that needs a reset.
repair:
  # `observe` reports the GPU and closes it, so that you can reset it. `reset` resets the GPU once no claim holds it.
  # `evict` also evicts the pods that hold the GPU, and adds the controller for that.
  mode: observe
  # How many automatic resets a GPU gets in 24 hours. After that, its Node asks for a reboot.
  maxResets: 3
  # No pod is evicted if more GPUs of one node than this, or GPUs on more nodes than this, fail within ten minutes.
  maxFaultyGpus: 2
  maxFaultyNodes: 5

# Lets a claim for a whole GPU set powerLimitWatts and lockedClocks. A claim can't raise the power limit that the GPU has.
powerSettings:
  enabled: false
  # The highest graphics clock that a claim may lock. 0 allows the card's highest.
  maxGraphicsMHz: 0

resources:
  gpus:
    # false leaves the GPUs to another driver, such as NVIDIA's device plugin, and serves only ComputeDomains.
    enabled: true
  # Multi-node NVLink jobs. Adds the CRD, the controller, a second container in the plugin's pod, and the IMEX pods.
  computeDomains:
    # If unset, ComputeDomains are on only if the GPUs are off, or the cluster has any during the install or upgrade.
    enabled:
    # The namespaces that may use allocationMode All. Their pods can reach the memory of every job in a clique.
    allChannelsNamespaces: []
    # Each ComputeDomain gets one of these IMEX channels. The NVIDIA driver has 2,048 channels by default.
    channels: 1536-2047
    # The most of those channels that one namespace gets, so that no tenant can take them all.
    maxChannelsPerNamespace: 384
    # How long a deleted ComputeDomain's channel rests. Keep this above the time that Kubernetes takes to notice a lost node.
    channelQuarantineSeconds: 120
    # How many claims for ComputeDomains one node takes at once.
    claimsPerNode: 32
    imex:
      # The Go chart's name for imex.mode.
      mode: ""
      # The control socket of the host's nvidia-imex, inside nvidiaDriverRoot. It is used in the mode hostManaged.
      hostSocketPath: /etc/nvidia-imex/imex_ctrl.sock

imex:
  # Pools of IMEX channels. Adds the controller, the DeviceClass imex.nvidia.com and the nodes' clique labels.
  enabled: false
  # Who runs nvidia-imex, for the pools and for ComputeDomains: driverManaged (the chart's IMEX pods) or hostManaged (you).
  # Defaults to hostManaged with imex.enabled, and otherwise to driverManaged. With both pools and ComputeDomains, set it.
  # The values below are for driverManaged.
  mode: ""
  # The most nodes in one NVLink clique. A change reaches each clique when that clique has no job.
  maxNodesPerClique: 18
  # Lets only the IMEX pods reach each other's ports. The cluster's network plugin must enforce NetworkPolicies.
  networkPolicy:
    enabled: true
  # A Secret with tls.crt, tls.key and ca.crt, for the name <the chart's full name>-imex. It turns mutual TLS on.
  tlsSecret: ""
  # If empty, the IMEX pod requests 10m of CPU and 64Mi.
  resources: {}

# What happens when a container opens a GPU, MIG capability or IMEX channel that it has not claimed.
enforcement:
  # "off", audit (report the open) or enforce (deny and report the open).
  mode: "off"
  # Pods in these namespaces may open every device. Use this for monitoring and driver pods.
  # The hand-over check also ignores their processes.
  # This chart's own pods are always exempt.
  exemptNamespaces: []

# Lets each plugin pod change only its own node's ResourceSlices, claims and Node, which RBAC cannot express.
# Without the policy, the plugin gets no permission to replace MPS or IMEX pods, to finish a migration, or to set Node
# conditions. Turning the policy off also disables checkConfigs.
admissionPolicy:
  enabled: true
  # Also refuses a new claim, template or class whose config the plugin would refuse. The Go chart's webhook.enabled=true
  # has the same effect.
  checkConfigs: true

# Lets tenants run `kubectl gpu-dra status`, which shows them their claims and what is free, and nothing of other tenants.
# Adds the controller, and lets whoever may view a namespace read its claims.
tenantStatus:
  enabled: false
  # The groups that get the ClusterRole <the chart's full name>-tenant. Bind the role yourself for single users.
  groups: [system:authenticated]

# The namespace of the Go driver's MPS Deployments. The plugin deletes each Deployment after its claim ends.
# Helm detects the namespace during an install or upgrade, but `helm template` cannot.
goDriverNamespace: ""

uninstall:
  # How long an uninstall waits for the nodes to clean up. Keep this below Helm's --timeout.
  timeoutSeconds: 120

# Objects for the Prometheus Operator, whose CRDs must be installed.
prometheus:
  podMonitor:
    enabled: false
    interval: 30s
  # Alerting rules. The rules expect the labels `job` and `node`, which the PodMonitor adds.
  rules:
    enabled: false
    # Where you serve docs/runbooks.md. Each alert then links to its section.
    runbookURL: ""
  # A ConfigMap with a Grafana dashboard. It needs no CRD.
  dashboard:
    enabled: false
    # The labels by which Grafana's sidecar finds the ConfigMap. Defaults to grafana_dashboard: "1".
    labels: {}
  # Labels for the PodMonitor and the rules, so that your Prometheus selects them.
  labels: {}

# `helm test` claims a device of this class, and runs nvidia-smi on the device.
test:
  deviceClassName: gpu.nvidia.com
  # Any image with glibc. Defaults to the driver's image.
  image: ""

# Simulated GPUs, for trying the driver. The simulator refuses to run on a node that has a real NVIDIA driver.
simulation:
  enabled: false
  # a100, h100, gb200, l4, a30 or v100.
  profile: h100
  gpus: 8
  # Which GPUs NVLink connects: none, pairs or all. Defaults to pairs for the a30 and the v100, none for the l4, and all for the rest.
  nvlink: ""
  # An image of the Dockerfile's `simulator` target. The tag defaults to the tag of the driver's image.
  image:
    repository: gpu-dra-sim
    tag: ""

image:
  repository: gpu-dra
  # Defaults to the chart's appVersion.
  tag: ""
  # Pins the image, as in sha256:….
  digest: ""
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
# Level 5 adds the driver's debug lines. Level 7 adds the debug lines of its libraries.
logVerbosity: 4

kubeletPlugin:
  # k0s uses /var/lib/k0s/kubelet, and MicroK8s uses /var/snap/microk8s/common/var/lib/kubelet.
  kubeletRootDirectoryPath: /var/lib/kubelet
  # The next two paths default to plugins_registry and plugins in the kubelet's root directory.
  kubeletRegistrarDirectoryPath: ""
  kubeletPluginsDirectoryPath: ""
  # The host directory for the library volumes and the hook. Keep it outside the kubelet's directory,
  # which pods in user namespaces cannot reach.
  volumeDirectoryPath: /var/lib/gpu-dra
  cdiDirectoryPath: /var/run/cdi
  # json or yaml.
  cdiFormat: json
  # Publishes GPUs even if a running device plugin also hands them out. Two pods may then get the same GPU.
  ignoreDevicePlugins: false
  # Prepares claims even if containerd reports that CDI is off. If CDI really is off, pods start without their GPUs.
  skipCdiCheck: false
  # Gives a device to its next pod even if processes or used memory are left on it.
  skipHandOverCheck: false
  metrics:
    enabled: true
    gpuHttpEndpoint: ":8080"
    computeDomainHttpEndpoint: ":8081"
    metricsPath: /metrics
    # Only this port serves the labels namespace, claim and pod, and only to a token that may get nodes/metrics.
    tlsPort: 8443
    # A Secret with tls.crt, tls.key and ca.crt, for the name <the chart's full name>-metrics. Without a Secret,
    # each plugin creates a self-signed certificate.
    tlsSecret: ""
    # Shows the labels namespace, claim and pod to any pod, and closes tlsPort. For scrapers that cannot authenticate.
    anonymousTenantLabels: false

  # The plugin runs on every Linux node. On a node without an NVIDIA driver, the plugin publishes no devices.
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  priorityClassName: system-node-critical
  podAnnotations: {}
  podLabels: {}
  # How long a new pod must be ready before a rollout goes on.
  minReadySeconds: 0
  # Lets the plugin's pods connect only to the ports 443 and 6443, on which API servers listen.
  networkPolicy:
    enabled: false
  podSecurityContext: {}
  # Replaces a plugin pod that serves GPUs even if the new pod finds no driver. Also lets maxUnavailable stop the
  # old pod before the new pod starts.
  forceRollout: false
  # The new pod registers before the old pod stops, so the node is never without a plugin. The chart turns a
  # maxUnavailable into a maxSurge of the same size.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0

  containers:
    gpus:
      env: []
      # If empty, the plugin requests 50m of CPU and 128Mi. docs/performance.md gives the reasons.
      resources: {}
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      # -1 turns the probes off. Without the probes, a bad rollout does not halt.
      healthcheckPort: 51516
    computeDomains:
      env: []
      # If empty, the container requests 10m of CPU and 64Mi.
      resources: {}
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true
      healthcheckPort: 51515
      # Labels each Node with its clique. With the GPU plugin, ComputeDomains and imex.enabled do that anyway.
      gpuCliqueLabelEnabled: false

# The controller, which is installed only with ComputeDomains, imex.enabled, repair.mode=evict or tenantStatus.enabled.
controller:
  # Two or more replicas turn leader election on.
  replicas: 1
  leaderElection:
    enabled: false
  # How long an IMEX pool stays published after its last node and its last claim are gone.
  poolLingerSeconds: 60
  # The controller has metrics only about ComputeDomains.
  metrics:
    enabled: true
    httpEndpoint: ":8080"
    metricsPath: /metrics
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # The pod leaves a lost node after 60 s. To change that, tolerate node.kubernetes.io/not-ready and unreachable here.
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  minReadySeconds: 0
  # The same policy as the plugin's.
  networkPolicy:
    enabled: false
  podSecurityContext: {}
  # If empty, the controller requests 10m of CPU and 64Mi.
  resources: {}
