# A pod that asks for a GPU as it did with the device plugin. The scheduler makes its claim.
# The cluster needs the feature gate DRAExtendedResource.
apiVersion: v1
kind: Pod
metadata:
  name: extended-gpu
spec:
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
