# Two GPUs that NVLink joins. The pod waits if no such two are free.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nvlink-pair
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
      constraints:
        - matchAttribute: gpu.nvidia.com/nvlinkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: nvlink-pair
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: nvlink-pair
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
