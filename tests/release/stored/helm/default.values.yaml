# values.schema.json checks these. The guide is docs/deployment.md.

image:
  repository: tierserve # where you pushed the image
  tag: "" # by default VERSION-cpu, or VERSION-cuda for pods with a GPU
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

replicas: 2 # ignored under autoscaling

model:
  # A Hugging Face repository id, random:PRESET, or a folder under /models. Empty is the bundled supernet.
  source: ""
  # A volume source to mount read-only at /models, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  # Where downloads and compiled GPU kernels are kept; by default an emptyDir, which a new pod fills again.
  cache: {}
  hubToken: {secret: "", key: token}

# The Secret that holds the API key. Without one, anything that can reach the Service may use it.
apiKey: {secret: "", key: api-key}

# Options of `tierserve serve`, such as {dtype: int8, default-tpot-budget-ms: 30, revision: v2}.
flags:
  log-format: json
env: [] # more environment variables, as in a container's spec

gpu:
  enabled: false # one for each replica
  resource: nvidia.com/gpu

# The server counts its threads from the CPU limit. Keep the request equal to it, so that forecasts hold.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 2Gi}

startupSeconds: 600 # allowed for download, loading and calibration

# The pod's grace period is the sum of these, and 5 s to exit.
drain:
  delaySeconds: 10 # a pod that is to stop goes on serving while proxies learn of it
  timeoutSeconds: 45 # then the requests that it holds get this long to finish

rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # with no GPU to spare, swap the two
disruptionBudget: {enabled: true, maxUnavailable: 1}

service: {type: ClusterIP, port: 8000, annotations: {}}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
serviceAccountName: ""

# Restricted, by the Pod Security Standards. Where the cluster assigns ids, set these three to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

# The first two need the Prometheus Operator; `labels` are those by which your Prometheus selects them.
serviceMonitor: {enabled: false, interval: 15s, labels: {}}
alerts: {enabled: false, labels: {}}
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}} # a ConfigMap for Grafana's sidecar

# Needs KEDA, and a Prometheus that scrapes the pods as the ServiceMonitor does.
autoscaling:
  enabled: false
  prometheus: "" # its URL
  minReplicas: 2
  maxReplicas: 8
  # Targets for one replica. The one that asks for the most replicas wins.
  degradedTokensPerSecond: 50
  requestsWaiting: 5
  requestsRunning: 32
  scaleDownSeconds: 600 # how long the load must stay low before a replica goes

# Needs the Gateway API Inference Extension, and an endpoint picker that you deploy.
inferencePool:
  enabled: false
  endpointPicker: {service: "", port: 9002, failureMode: FailOpen}

# A Job that runs `tierserve-train run ARGS` under torchrun.
training:
  enabled: false
  args: [] # such as [--data, /data/corpus.jsonl, --out, /data/run]
  volume: {} # a volume source, mounted at /data; several nodes must all be able to write to it
  nodes: 1
  gpusPerNode: 0 # one process for each, or a single process on the CPU
  resources:
    requests: {cpu: 4, memory: 8Gi}
    limits: {memory: 8Gi}
  retries: 6 # each resumes from the last checkpoint
  checkpointSeconds: 120 # the grace period, in which the trainer saves its state
