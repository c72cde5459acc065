# Four teams each ask for 24 GiB. Three fit on an 80 GB GPU, and the fourth goes to the next.
# Needs the Helm value consumableShares=memory. With mps.forShares, MPS holds each process to its claim's share.
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fraction
  namespace: team-a
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 24Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: fraction
  namespace: team-a
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: fraction
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-b
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fraction
  namespace: team-b
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 24Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: fraction
  namespace: team-b
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: fraction
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-c
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fraction
  namespace: team-c
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 24Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: fraction
  namespace: team-c
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: fraction
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-d
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fraction
  namespace: team-d
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 24Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: fraction
  namespace: team-d
spec:
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: fraction
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims:
          - name: gpus
