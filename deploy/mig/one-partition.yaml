# One small partition of an H100, whether it exists already or is made on demand.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-partition
spec:
  spec:
    devices:
      requests:
        - name: partition
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
---
apiVersion: v1
kind: Pod
metadata:
  name: one-partition
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: one-partition
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
