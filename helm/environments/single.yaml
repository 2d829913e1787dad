# Both planes on one cluster. Sync with --selector stack=control-plane, register the cluster, and then sync it all.
kubeContext: single
image: {repository: registry.example.com/fnplane}
controlPlane: {enabled: true}
computePlane: {enabled: true, handoff: ../single-register-values.yaml}
