# One GPU with at least 100 GiB if there is one, and otherwise any two.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: first-available
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: large
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel:
                    expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('100Gi')) >= 0
            - name: two-small
              deviceClassName: gpu.nvidia.com
              count: 2
---
apiVersion: v1
kind: Pod
metadata:
  name: first-available
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: first-available
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
            request: gpu
