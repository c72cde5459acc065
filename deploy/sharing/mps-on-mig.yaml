# Two pods run at once on one partition of an H100, whether it exists already or is made on demand.
# Needs the Helm value mps.enabled=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mps-on-mig
spec:
  devices:
    requests:
      - name: partition
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
            - cel:
                expression: device.attributes['gpu.nvidia.com'].profile == '3g.40gb'
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: MigDeviceConfig
            sharing:
              strategy: MPS
              mpsConfig:
                defaultActiveThreadPercentage: 50
                defaultPinnedDeviceMemoryLimit: 16Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-on-mig-a
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: mps-on-mig
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-on-mig-b
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: mps-on-mig
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
