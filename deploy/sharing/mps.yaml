# Two pods run at once on one GPU, each process with half of its threads and 10 GiB.
# Needs the Helm value mps.enabled=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mps
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: GpuConfig
            sharing:
              strategy: MPS
              mpsConfig:
                defaultActiveThreadPercentage: 50
                defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-a
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: mps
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
  name: mps-b
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: mps
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
