# Install this chart once in each cluster, in the namespace `monitoring`.
observability:
  profile: all # Which planes the cluster has: control, compute or all. `disabled` installs nothing.

# Labels that are added to every series. Clusters that share a backend need different `cluster` values.
labels:
  cluster: default

monitors:
  interval: 30s
  dcgm: {enabled: true, namespace: gpu-operator} # The GPU Operator's exporter.

metricsBackend:
  # install: VictoriaMetrics, at http://vmsingle:8428.
  # existing: the collector writes to remoteWriteEndpoint.
  # disabled: no backend and no collector are installed, and your Prometheus Operator scrapes the pods.
  mode: install
  remoteWriteEndpoint: ""
  promqlEndpoint: "" # Without /api/v1. If set, this release evaluates the alert rules against it.
  authentication:
    mode: none # Or token, or mtls.
    secretName: "" # A Secret with the key `token`, or with tls.crt and tls.key.
  caSecretName: "" # A Secret with ca.crt. By default, the images' own certificate authorities are trusted.
  allowPlaintext: false # Allows sending the token to an http:// address.

# Namespaces that may reach VictoriaMetrics and vmalert, such as your Grafana's. `monitoring` and the autoscaler always may.
readers: []

# PodMonitors and a PrometheusRule. With `auto`, they are installed if the cluster has their CRDs.
prometheusOperator:
  enabled: auto
  labels: {} # The labels by which your Prometheus selects these objects.

collector:
  image: otel/opentelemetry-collector-contrib:0.165.0
  resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
  # An OTLP/HTTP endpoint to forward spans to. If set, the collector accepts spans at http://nvcf-observability:4318.
  tracesEndpoint: ""

victoriaMetrics:
  image: victoriametrics/victoria-metrics:v1.151.0
  resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 2Gi}}
  retention: 30d
  storageSize: 16Gi
  storageClass: ""

alerts:
  enabled: true
  alertmanagerURL: "" # If empty, alerts appear only in the dashboards and at http://vmalert:8880.
  image: victoriametrics/vmalert:v1.151.0
  resources: {requests: {cpu: 20m, memory: 64Mi}, limits: {memory: 256Mi}}

# The dashboards, as ConfigMaps that the sidecar of Grafana's chart discovers by these labels.
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}

imagePullSecrets: []
nodeSelector: {}
tolerations: []
