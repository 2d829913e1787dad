# A control plane for production, on a cluster of its own.
kubeContext: control
image: {repository: registry.example.com/fnplane}
controlPlane: {enabled: true, files: [control-plane/examples/production.yaml]}
