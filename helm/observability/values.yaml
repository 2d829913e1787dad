# Install it once in a cluster, in the namespace `monitoring`.
observability:
  profile: all # Which planes the cluster has: control, compute or all. `disabled` installs nothing.

# Every series gets these. Clusters that share a backend must differ in `cluster`.
labels:
  cluster: default

monitors:
  interval: 30s
  dcgm: {enabled: true, namespace: gpu-operator} # The GPU Operator's exporter.

metricsBackend:
  # install: VictoriaMetrics, at http://vmsingle:8428.
  # existing: the collector writes to remoteWriteEndpoint.
  # disabled: there is no collector either, and your Prometheus Operator does the work.
  mode: install
  remoteWriteEndpoint: ""
  promqlEndpoint: "" # Without /api/v1. With it, this release evaluates the alert rules there.
  authentication:
    mode: none # Or token, or mtls.
    secretName: "" # With the key `token`, or tls.crt and tls.key.
  caSecretName: "" # With ca.crt. By default the images' own authorities.
  allowPlaintext: false # Lets a token go to an http:// address.

# Namespaces that may reach VictoriaMetrics and vmalert, such as your Grafana's. `monitoring` and the autoscaler always may.
readers: []

# PodMonitors and a PrometheusRule. With `auto`, they are installed if the cluster has their kinds.
prometheusOperator:
  enabled: auto
  labels: {} # Those by which your Prometheus selects them.

collector:
  image: otel/opentelemetry-collector-contrib:0.165.0
  resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
  # Where spans go, by OTLP over HTTP. With it, the collector takes them at http://nvcf-observability:4318.
  tracesEndpoint: ""

victoriaMetrics:
  image: victoriametrics/victoria-metrics:v1.151.0
  resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 2Gi}}
  retention: 30d
  storageSize: 16Gi
  storageClass: ""

alerts:
  enabled: true
  alertmanagerURL: "" # Without one, alerts show only in the dashboards and at http://vmalert:8880.
  image: victoriametrics/vmalert:v1.151.0
  resources: {requests: {cpu: 20m, memory: 64Mi}, limits: {memory: 256Mi}}

# ConfigMaps, for the sidecar of Grafana's chart to find.
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}

imagePullSecrets: []
nodeSelector: {}
tolerations: []
