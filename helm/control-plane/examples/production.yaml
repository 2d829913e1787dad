# A control plane that survives an upgrade or a lost node without downtime. It needs three nodes, cert-manager and a
# load balancer.
# Point plane.example.com and its subdomains at the gateway, and nats.plane.example.com at NATS.
global:
  domain: plane.example.com
  image: {registry: registry.example.com}
  workerEndpoints: {nats: "tls://nats.plane.example.com:4222"}

tls: {mode: certManager}

defaults:
  replicaCount: 2
  strategy: {maxSurge: 1, maxUnavailable: 0}
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}

invocation:
  resources:
    requests: {cpu: 1, memory: 512Mi}

gateway:
  service: {type: LoadBalancer, port: 443}
  resources:
    requests: {cpu: 500m}

grpcproxy:
  service: {type: LoadBalancer}

blobs: {size: 500Gi, storageClass: shared-files}

cassandra:
  replicaCount: 3
  heap: 4G
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {memory: 8Gi}
  storageSize: 100Gi
  podDisruptionBudget: {enabled: true, minAvailable: 2}

nats:
  replicaCount: 3
  service: {type: LoadBalancer}
  podDisruptionBudget: {enabled: true, minAvailable: 2}

openbao:
  replicaCount: 3
  podDisruptionBudget: {enabled: true, minAvailable: 2}
