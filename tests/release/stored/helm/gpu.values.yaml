# One NVIDIA GPU for each replica. The host's memory holds the checkpoint while it loads.
gpu: {enabled: true}
resources:
  requests: {cpu: 4, memory: 16Gi}
  limits: {cpu: 4, memory: 16Gi}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
