# A whole GPU with a lower power limit and locked clocks. It needs the Helm value powerSettings.enabled=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: capped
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
            powerLimitWatts: 300
            lockedClocks:
              graphicsMHz: {min: 900, max: 1200}
---
apiVersion: v1
kind: Pod
metadata:
  name: capped
spec:
  resourceClaims:
    - name: gpu
      resourceClaimName: capped
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
