# Give the file that `fnplane cluster register` wrote, as it is, with --values. It sets clusterID, clusterGroupID, ncaID,
# region and clusterName, and under selfManaged the plane's address and how to trust it.

# For the operator, the agent and the workers.
image:
  repository: fnplane
  tag: "" # By default the chart's appVersion.
# Such as [{name: registry}]. The Secret must be in nvca-operator, nvca-system and nvcf-backend.
imagePullSecrets: []

selfManaged:
  icmsServiceURL: ""
  # Each of these three is by default at the address above.
  essServiceURL: ""
  tasksServiceURL: ""
  revalServiceURL: ""
  natsURL: "" # By default as the plane says.
  caBundle: "" # PEM. By default the image's own authorities.
  allowPlaintext: false # For development: it lets http:// and nats:// carry credentials.
  nvcaVersion: "" # Holds the agent and the workers at another tag than the operator's.
  featureGateValues: []
  clusterAttributes: []

# The NVCFBackend's agentConfig, which docs/kubernetes.md describes. For example:
#   allowedHosts: ["registry.lan:5000"]
#   resources: {requests: {cpu: 200m}}
#   volumes: [{name: weights, hostPath: /mnt/weights, accounts: ["*"]}]
#   workload:
#     workerResources: {limits: {memory: 2Gi}}
#     modelCache: {enabled: true, storageClasses: [nfs], size: 2Ti}
agent: {}

networkPolicy:
  # What instances may not reach. By default, the private ranges.
  # clusterNetworkCIDRs: [10.0.0.0/8]
  # By name, a NetworkPolicy or only its spec: --set-file networkPolicy.customPolicies.dns=dns.yaml
  customPolicies: {}

# The objects by which gangs keep to one NVLink clique. With `auto`, each is installed if the cluster has its kind.
topology:
  kai: auto
  grove: auto

# The operator's own pod, and those of the chart's Jobs.
resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 512Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""
