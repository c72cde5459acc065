# Lets a namespace's claims ask for four whole GPUs and seven MIG partitions, and for no GPU for a virtual machine.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpus
spec:
  hard:
    gpu.nvidia.com.deviceclass.resource.k8s.io/devices: "4"
    mig.nvidia.com.deviceclass.resource.k8s.io/devices: "7"
    vfio.gpu.nvidia.com.deviceclass.resource.k8s.io/devices: "0"
    # Pods that request the resource, and have no claim of their own.
    requests.nvidia.com/gpu: "4"
