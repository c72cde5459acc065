# Two pods, each with a GPU of its own. The template makes one claim for each pod.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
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
  name: one-gpu-a
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: one-gpu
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
  name: one-gpu-b
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: one-gpu
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
