# A job on two GB200 nodes. The controller makes the template training-channel, whose claims all get the domain's channel.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: training
spec:
  channel:
    resourceClaimTemplate:
      name: training-channel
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
      # A domain does not keep its pods in one clique by itself.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: nvidia.com/gpu.clique
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: training
      resourceClaims:
        - name: gpus
          resourceClaimTemplateName: four-gpus
        - name: channel
          resourceClaimTemplateName: training-channel
      containers:
        - name: main
          image: debian:stable-slim
          command: [sh, -c, "nvidia-smi -L; ls /dev/nvidia-caps-imex-channels; trap exit TERM; sleep 86400 & wait"]
          resources:
            claims:
              - name: gpus
              - name: channel
