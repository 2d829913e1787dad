# Pass the file from `fnplane cluster register` unchanged, with --values. It sets clusterID, clusterGroupID, ncaID,
# region and clusterName, and under selfManaged the control plane's address and certificate authority.

# The image of the operator, the agent and the workers.
image:
  repository: fnplane
  tag: "" # By default the chart's appVersion.
# Such as [{name: registry}]. The Secret must be in nvca-operator, nvca-system and nvcf-backend.
imagePullSecrets: []

selfManaged:
  icmsServiceURL: ""
  # These three default to icmsServiceURL.
  essServiceURL: ""
  tasksServiceURL: ""
  revalServiceURL: ""
  natsURL: "" # By default, the URL that the control plane advertises.
  caBundle: "" # Certificate authorities in PEM. By default, the image's own.
  allowPlaintext: false # For development only: allows credentials over http:// and nats://.
  nvcaVersion: "" # Pins the agent and the workers to a different image tag from the operator's.
  featureGateValues: []
  clusterAttributes: []

# The NVCFBackend's agentConfig, which docs/how-to/kubernetes.md describes. For example:
#   allowedHosts: ["registry.lan:5000"]
#   resources: {requests: {cpu: 200m}}
#   volumes: [{name: weights, hostPath: /mnt/weights, accounts: ["*"]}]
#   workload:
#     workerResources: {limits: {memory: 2Gi}}
#     modelCache: {enabled: true, storageClasses: [nfs], size: 2Ti}
#     bundleCache: {hostPath: /mnt/nvme/fnplane, idleTimeout: PT72H}
agent: {}

networkPolicy:
  # The networks that instances may not reach. By default, the private ranges.
  # clusterNetworkCIDRs: [10.0.0.0/8]
  # Extra policies by name, each a NetworkPolicy or its spec: --set-file networkPolicy.customPolicies.dns=dns.yaml
  customPolicies: {}

# The topologies that keep a gang in one NVLink clique. With `auto`, each is installed if the cluster has its CRD.
topology:
  kai: auto
  grove: auto

# These apply to the operator's pod and to the chart's Jobs.
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
