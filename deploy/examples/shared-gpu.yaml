# One GPU for three containers in two pods, which all name the same claim.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-gpu
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-gpu-a
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: shared-gpu
  containers:
    - name: first
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
    - name: second
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-gpu-b
spec:
  resourceClaims:
    - name: gpus
      resourceClaimName: shared-gpu
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
