# A pod gets one GPU through VFIO, with the config that KubeVirt needs. It needs featureGates.PassthroughSupport.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vfio-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vfio.gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: VfioDeviceConfig
              iommu:
                backendPolicy: LegacyOnly
                enableAPIDevice: true
---
apiVersion: v1
kind: Pod
metadata:
  name: vfio
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: vfio-gpu
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "ls /dev/vfio; exec sleep infinity"]
      resources:
        claims:
          - name: gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  terminationGracePeriodSeconds: 1
