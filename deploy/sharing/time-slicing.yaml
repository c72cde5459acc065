# Two pods take long turns on one GPU. Its earlier time slice comes back when both have ended.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: time-slicing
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
              strategy: TimeSlicing
              timeSlicingConfig:
                interval: Long
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slicing-a
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: time-slicing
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
  name: time-slicing-b
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: time-slicing
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
