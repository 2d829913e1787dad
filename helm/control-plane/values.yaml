# docs/control-plane.md explains these, and examples/production.yaml is a plane that is upgraded with no downtime.

global:
  # Callers use this name, and those of the services under it: api.<domain>, invocation.<domain> and so on.
  domain: localhost
  clusterDomain: cluster.local
  # Build the repository's Dockerfile, and push it where the cluster can pull it. The tag defaults to the appVersion.
  image: {registry: "", repository: fnplane, tag: "", pullPolicy: IfNotPresent}
  # Names of Secrets in the release's namespace. They are copied to the others.
  imagePullSecrets: []
  storageClass: ""
  # For every pod, unless its own section says otherwise.
  nodeSelector: {}
  tolerations: []
  # Settings of every service, such as FNPLANE_LOG_LEVEL.
  env: {}
  # Identity providers, as in FNPLANE_TRUSTED_ISSUERS.
  trustedIssuers: []
  workerEndpoints:
    # NATS as clusters reach it, such as tls://nats.example.com:4222. By default, as the services do.
    nats: ""
  observability:
    tracing: {endpoint: ""} # OTLP over HTTP.

# The certificate of the gateway, the gRPC port and NATS: all that callers and other clusters dial.
# In every mode but plaintext, the bundled servers get theirs from the plane's own authority.
tls:
  # selfSigned, certManager, existingSecret or, for development, plaintext.
  mode: selfSigned
  # Names beyond global.domain, its subdomains and those of the Services.
  dnsNames: []
  ipAddresses: []
  # Authorities in PEM that the services trust beside the public ones: --set-file tls.trustBundle=ca.pem
  trustBundle: ""
  # A kubernetes.io/tls Secret that is in both nvcf and nats-system.
  existingSecret: ""
  certManager:
    # Without a name, the chart makes the ClusterIssuer nvcf-openbao-pki, which signs through OpenBao.
    issuerName: ""
    issuerKind: ClusterIssuer
    # Where cert-manager runs, and its service account.
    namespace: cert-manager
    serviceAccount: cert-manager
    duration: 2160h

# Each service's section takes all of these, and is laid over them.
defaults:
  replicaCount: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  strategy: {maxSurge: 1, maxUnavailable: 0}
  # With one of minAvailable and maxUnavailable.
  podDisruptionBudget: {enabled: false}
  # How long a stopping pod goes on as usual, so that every node has stopped sending to it.
  preStopSeconds: 5
  # How long its open requests then get.
  shutdownSeconds: 120
  env: {}
  envFrom: []
  podAnnotations: {}
  affinity: {}
  priorityClassName: ""
  volumes: []
  volumeMounts: []

api:
  # A short way to trust one more issuer, in every service.
  jwt: {issuerUri: "", jwkSetUri: "", audience: fnplane}
nvctApi:
  # In place of api.jwt, for tasks alone.
  jwt: {issuerUri: "", jwkSetUri: "", audience: fnplane}
apikeys:
  # Whoever reaches the gateway is an admin. Only for the domain localhost.
  openAdmin: false
ess: {}
icms: {}
functionautoscaler: {}
invocation:
  resources:
    requests: {cpu: 250m, memory: 192Mi}
    limits: {memory: 2Gi}
reval:
  resources:
    limits: {memory: 2Gi} # Two helm processes.
nvcfUi: {}

# The gRPC and WebSocket port, which invocation serves.
grpcproxy:
  service: {type: ClusterIP, port: 10081, annotations: {}}

# One port for the whole plane, by host name or path. Clusters and the fnplane command dial it.
gateway:
  enabled: true
  service: {type: ClusterIP, port: 8080, annotations: {}}

addons:
  llm: {enabled: true}
  # config is the content of FNPLANE_VANITY_FILE.
  vanityGateway: {enabled: false, config: {}}
  nvcfUi: {enabled: false}

# Where assets, large results and tasks' results are kept. Give at most one of size, existingClaim and url.
# With none, the chart makes a ReadWriteOnce claim of 20Gi.
blobs:
  size: ""
  storageClass: ""
  # Of the claim that size or existingClaim gives. With ReadWriteOnce, the pods that mount it are kept on one node.
  accessMode: ReadWriteMany
  existingClaim: ""
  url: ""

ingress:
  gatewayApi:
    enabled: false
    # Yours. shared ends TLS for the HTTP routes, and the other two pass TCP on.
    gateways:
      shared: {name: "", namespace: "", sectionName: ""}
      grpc: {name: "", namespace: "", sectionName: ""}
      nats: {name: "", namespace: "", sectionName: ""}
    # Each HTTP route also takes `hostnames`. One to a part that is switched off is left out.
    routes:
      gateway: {enabled: true}
      nvcfApi: {enabled: true}
      nvctApi: {enabled: true}
      apiKeys: {enabled: true}
      invocation: {enabled: true}
      llmApiGateway: {enabled: true}
      vanityGateway: {enabled: true}
      sis: {enabled: true}
      reval: {enabled: true}
      ess: {enabled: false}
      nvcfUi: {enabled: true}
      grpc: {enabled: true}
      nats: {enabled: false}

migrations:
  enabled: true
  # For each Job of the chart.
  deadlineSeconds: 900

# An idle pod in which to run `fnplane backup` and `fnplane restore`.
backup:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 1Gi}

# Only the plane's own pods reach the services and the bundled Cassandra and OpenBao, and only NATS its cluster port.
networkPolicies:
  enabled: true
  # Namespaces that may also call the services directly, in plain text, instead of through the gateway.
  callers: []
  # Namespaces that may reach the metrics ports, besides monitoring.
  scrapers: []

cassandra:
  mode: bundled # Or existing.
  image: cassandra:5.0.9
  # Each row has a copy on up to three members. That number is fixed by the first install.
  replicaCount: 1
  heap: 1G
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {memory: 2Gi}
  storageSize: 20Gi
  podDisruptionBudget: {enabled: false}
  # Only for the upgrade that moves a ring to TLS, if it is rendered by `helm template`. `helm upgrade` sees the need itself.
  acceptPlaintext: false
  # Laid over the chart's cassandra.yaml.
  config: {}
  existing:
    hosts: []
    # In the release's namespace, with username and password.
    secretName: ""
    tls: true
    datacenter: ""
    keyspacePrefix: fnplane_
    # Of new keyspaces, such as {class: NetworkTopologyStrategy, dc1: 3}.
    replication: {}

nats:
  mode: bundled
  image: nats:2.15.3-alpine
  replicaCount: 1
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 1Gi}
  podDisruptionBudget: {enabled: false}
  service: {type: ClusterIP, port: 4222, annotations: {}}
  existing:
    # It must include login.conf of the Secret nvcf/fnplane-nats.
    url: ""

openbao:
  mode: bundled
  image: openbao/openbao:2.6.5
  replicaCount: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  storageSize: 2Gi
  podDisruptionBudget: {enabled: false}
  existing:
    url: ""
    namespace: ""
    mount: secret
    prefix: fnplane
    # In the release's namespace, with role_id and secret_id, or token. Without it, the Kubernetes login is used.
    secretName: ""
    loginMount: ""
    # Where cert-manager signs.
    pkiPath: pki/sign/fnplane
