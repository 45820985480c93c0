alerts:
  enabled: true
  labels:
    release: prometheus
apiKey:
  secret: keys
autoscaling:
  enabled: true
  prometheus: http://prometheus.monitoring:9090
dashboard:
  enabled: true
env:
- name: OTEL_SERVICE_NAME
  value: stories
flags:
  default-tpot-budget-ms: 12.5
  dtype: bfloat16
  max-queue: 2000000
  served-model-name: 'a: b'
gpu:
  enabled: true
image:
  pullSecrets:
  - images
  repository: images.example/tierserve
inferencePool:
  enabled: true
  endpointPicker:
    service: picker
model:
  cache:
    persistentVolumeClaim:
      claimName: cache
  hubToken:
    secret: hub
  source: /models/supernet
  volume:
    persistentVolumeClaim:
      claimName: models
nodeSelector:
  pool: gpu
podAnnotations:
  note: 'yes'
podLabels:
  team: stories
serviceMonitor:
  enabled: true
  labels:
    release: prometheus
tolerations:
- key: nvidia.com/gpu
  operator: Exists
training:
  args:
  - --data
  - /data/corpus.jsonl
  - --out
  - /data/run
  - --steps
  - 1000000
  enabled: true
  gpusPerNode: 8
  nodes: 2
  volume:
    persistentVolumeClaim:
      claimName: runs
