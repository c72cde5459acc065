# A monitor for shared GPUs. The scheduler checks even an admin's request against a GPU's free memory, and a request
# that names no memory asks for all of it. This request therefore asks for 1Mi, and waits only while a GPU is fully claimed.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-monitor
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: all-gpus
  namespace: gpu-monitor
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
            capacity:
              requests:
                memory: 1Mi
---
apiVersion: v1
kind: Pod
metadata:
  name: monitor
  namespace: gpu-monitor
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: all-gpus
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
