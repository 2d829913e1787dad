# The topologies that charts name to keep a gang in one NVLink clique. Each is installed if the cluster has its CRD.
apiVersion: kai.scheduler/v1alpha1
kind: Topology
metadata: {name: nvcf-mnnvl-topology}
spec:
  levels: [{nodeLabel: nvidia.com/gpu.clique}, {nodeLabel: kubernetes.io/hostname}]
---
apiVersion: grove.io/v1alpha1
kind: ClusterTopologyBinding
metadata: {name: nvcf-mnnvl-topology-binding}
spec:
  levels: [{domain: gpuclique, key: nvidia.com/gpu.clique}, {domain: hostname, key: kubernetes.io/hostname}]
