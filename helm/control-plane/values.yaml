# docs/reference/control-plane-chart.md explains these values.
# examples/production.yaml is a setup that upgrades without downtime.

global:
  # The domain that callers use. Each service has a subdomain: api.<domain>, invocation.<domain> and so on.
  domain: localhost
  # Each function is at <function id>.<functionDomain>. The default is invocation.<domain>.
  functionDomain: ""
  clusterDomain: cluster.local
  # The networks of the cluster's pods. The services believe X-Forwarded-* headers from these addresses, which must
  # include the gateway and any Gateway API proxy.
  podNetworks: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]
  # Build the repository's Dockerfile, and push it where the cluster can pull it. The tag defaults to the appVersion.
  image: {registry: "", repository: fnplane, tag: "", pullPolicy: IfNotPresent}
  # Names of Secrets in the release's namespace. The chart copies them to its other namespaces.
  imagePullSecrets: []
  storageClass: ""
  # These two apply to every pod whose own section does not set them.
  nodeSelector: {}
  tolerations: []
  # Environment variables for every service, such as FNPLANE_LOG_LEVEL.
  env: {}
  # The identity providers whose tokens are accepted, in the format of FNPLANE_TRUSTED_ISSUERS.
  trustedIssuers: []
  workerEndpoints:
    # The URL by which clusters reach NATS, such as tls://nats.example.com:4222. By default, the in-cluster URL.
    nats: ""
  observability:
    tracing: {endpoint: ""} # An OTLP/HTTP endpoint for traces.

# The certificate of the endpoints that callers and other clusters connect to: the gateway, the gRPC port and NATS.
# In every mode but plaintext, the bundled servers get their certificates from the control plane's own authority.
tls:
  # selfSigned, certManager, existingSecret or, for development, plaintext.
  mode: selfSigned
  # Extra names for the certificate. It already covers global.domain, its subdomains and the Services.
  dnsNames: []
  ipAddresses: []
  # Certificate authorities in PEM that the services trust besides the public ones: --set-file tls.trustBundle=ca.pem
  trustBundle: ""
  # The name of a kubernetes.io/tls Secret, which must exist in the namespaces nvcf and nats-system.
  existingSecret: ""
  certManager:
    # If this is empty, the chart creates the ClusterIssuer nvcf-openbao-pki, which signs through OpenBao.
    issuerName: ""
    issuerKind: ClusterIssuer
    # The namespace and the service account of cert-manager.
    namespace: cert-manager
    serviceAccount: cert-manager
    duration: 2160h

# Defaults for every service. A service's own section can override any of them.
defaults:
  replicaCount: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  strategy: {maxSurge: 1, maxUnavailable: 0}
  # If enabled, also set either minAvailable or maxUnavailable.
  podDisruptionBudget: {enabled: false}
  # How long a terminating pod keeps serving, so that every node has time to stop routing to it.
  preStopSeconds: 5
  # How long the pod's open requests then have to finish.
  shutdownSeconds: 120
  env: {}
  envFrom: []
  podAnnotations: {}
  affinity: {}
  priorityClassName: ""
  volumes: []
  volumeMounts: []

api:
  # The image that an uploaded folder runs in unless it names one. `{python}` stands for the Python version, as in
  # mirror.example.com/library/python:{python}. The default is the official Python image.
  baseImage: ""
  # The Python version of that image unless a folder asks for another, in quotes, such as "3.12".
  basePython: ""
  # A shorthand that makes every service trust one more token issuer.
  jwt: {issuerUri: "", jwkSetUri: "", audience: fnplane}
nvctApi:
  # Replaces api.jwt, for the tasks service only.
  jwt: {issuerUri: "", jwkSetUri: "", audience: fnplane}
apikeys:
  # If true, anyone who can reach the gateway is an admin. It is allowed only with the domain localhost.
  openAdmin: false
ess: {}
icms: {}
functionautoscaler: {}
invocation:
  # With `workers: N`, each pod runs N replicas as processes, to use N cores. Raise its resources to match.
  resources:
    requests: {cpu: 250m, memory: 192Mi}
    limits: {memory: 2Gi}
reval:
  resources:
    limits: {memory: 2Gi} # Enough for two helm processes.
nvcfUi: {}

# The gRPC and WebSocket port, which invocation serves.
grpcproxy:
  service: {type: ClusterIP, port: 10081, annotations: {}}

# One port for the whole control plane, routed by host name or path. Clusters and the fnplane command connect to it.
gateway:
  enabled: true
  service: {type: ClusterIP, port: 8080, annotations: {}}
  # The proxies whose X-Forwarded-* headers the gateway believes. With the Gateway API, the default is podNetworks.
  trustedProxies: []

addons:
  llm: {enabled: true}
  # config is the content of FNPLANE_VANITY_FILE.
  vanityGateway: {enabled: false, config: {}}
  nvcfUi: {enabled: false}

# The storage for uploaded folders, assets, large results and tasks' results. Set at most one of size, existingClaim and
# url. If none is set, the chart creates a ReadWriteOnce claim of 20Gi, which is too small for folders with large
# weights. To enlarge that claim, set size, and set accessMode to ReadWriteOnce.
blobs:
  size: ""
  storageClass: ""
  # The access mode of the claim from size or existingClaim. With ReadWriteOnce, its pods are kept on one node.
  accessMode: ReadWriteMany
  existingClaim: ""
  url: ""

ingress:
  gatewayApi:
    enabled: false
    # Your own Gateways. `shared` terminates TLS for the HTTP routes, and the other two forward TCP.
    gateways:
      shared: {name: "", namespace: "", sectionName: ""}
      grpc: {name: "", namespace: "", sectionName: ""}
      nats: {name: "", namespace: "", sectionName: ""}
    # Each HTTP route also takes `hostnames`. A route to a disabled component is not created.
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
  # The time limit of each of the chart's Jobs.
  deadlineSeconds: 900

# An idle pod in which to run `fnplane backup` and `fnplane restore`.
backup:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {memory: 1Gi}

# Lets only the control plane's pods reach the services and the bundled Cassandra and OpenBao, and only NATS members
# reach the NATS cluster port.
networkPolicies:
  enabled: true
  # Namespaces that may also call the services directly, in plain text, instead of through the gateway.
  callers: []
  # Namespaces that may reach the metrics ports, besides monitoring.
  scrapers: []

cassandra:
  mode: bundled # Or existing.
  image: cassandra:5.0.9
  # Each row is replicated to at most three members. The first install fixes the replication factor.
  replicaCount: 1
  heap: 1G
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {memory: 2Gi}
  storageSize: 20Gi
  podDisruptionBudget: {enabled: false}
  # Set this only for the upgrade that turns on TLS, and only with `helm template`. `helm upgrade` detects the need.
  acceptPlaintext: false
  # Overrides for the chart's cassandra.yaml.
  config: {}
  existing:
    hosts: []
    # A Secret in the release's namespace, with the keys username and password.
    secretName: ""
    tls: true
    datacenter: ""
    keyspacePrefix: fnplane_
    # The replication of new keyspaces, such as {class: NetworkTopologyStrategy, dc1: 3}.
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
    # Your NATS server's configuration must include login.conf from the Secret nvcf/fnplane-nats.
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
    # A Secret in the release's namespace, with role_id and secret_id, or with token. If empty, the services use
    # Kubernetes authentication.
    secretName: ""
    loginMount: ""
    # The path at which cert-manager has certificates signed.
    pkiPath: pki/sign/fnplane
