apiVersion: v2
name: gpu-dra
description: A Kubernetes DRA driver for NVIDIA GPUs that needs no container toolkit
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.34.0-0"
keywords: [gpu, nvidia, dra]
