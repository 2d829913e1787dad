# A GPU cluster that runs gangs. Copy it for each cluster.
kubeContext: gpu-a
image: {repository: registry.example.com/fnplane}
computePlane:
  enabled: true
  handoff: ../gpu-a-register-values.yaml
  values:
    selfManaged: {clusterAttributes: [AccountIsolation]}
addons:
  kaiScheduler: {enabled: true}
  groveOperator: {enabled: true}
