# A job on two GB200 nodes. Its pods name one claim, so they get the same channel and land in one clique.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: training-channel
spec:
  devices:
    requests:
      - name: channel
        exactly:
          deviceClassName: imex.nvidia.com
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 4
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - name: gpus
          resourceClaimTemplateName: four-gpus
        # Last, because the kubelet of 1.34.3 skips the claims after one that is prepared already.
        - name: channel
          resourceClaimName: training-channel
      containers:
        - name: main
          image: debian:stable-slim
          command: [sh, -c, "nvidia-smi -L; ls /dev/nvidia-caps-imex-channels; trap exit TERM; sleep 86400 & wait"]
          resources:
            claims:
              - name: channel
              - name: gpus
