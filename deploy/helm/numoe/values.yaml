# No image is published. Build deploy/docker/Dockerfile, and push it to your own registry.
image: numoe:0.2.0

# As in a deployment file. A path is inside the volume at /models.
model:
  source: ibm-granite/granite-3.1-1b-a400m-instruct
  context: 8192
placement: {}
extraArgs: []

# Holds model files and the hub's cache. Without a claim, each new pod downloads the model again.
modelsClaim: ""

# A Secret with the keys token, worker-token and admin-token, and perhaps hf-token.
secret: numoe

listenHost: 0.0.0.0
ports: {grpc: 50051, http: 8080, metrics: 9091, worker: 50061}

startupSeconds: 3600  # for the download and the loading
drainSeconds: 120

# Requests are set to these limits too. With whole CPUs, that gives a pod cores of its own, to pin its threads to, on
# nodes whose kubelet has cpuManagerPolicy: static. For one NUMA node a pod, add memoryManagerPolicy: Static and
# topologyManagerPolicy: single-numa-node. Label such nodes, and select them here.
resources: {cpu: 8, memory: 32Gi}
nodeSelector: {}
tolerations: []

# Without SYS_NICE, a worker cannot bind its memory to its node. Set this to [] where a Pod Security Standard forbids it.
capabilities: [SYS_NICE]

# More pods that each take a run of blocks, for a model that outgrows one. They are sent their part of it.
workers:
  count: 0
  resources: {cpu: 8, memory: 32Gi}

serviceMonitor:
  enabled: false
  labels: {}
