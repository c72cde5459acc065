# One claim with three GPUs in two requests. Each container gets only the request that it names.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: several-gpus
spec:
  spec:
    devices:
      requests:
        - name: train
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
        - name: evaluate
          exactly:
            deviceClassName: gpu.nvidia.com
      constraints:
        - requests: [train]
          matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: several-gpus
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: several-gpus
  containers:
    - name: train
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
            request: train
    - name: evaluate
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
            request: evaluate
