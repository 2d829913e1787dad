# An environment is one cluster: a file beside this one, which is laid over it. Paths are relative to helm/.
kubeContext: ""

# Your build of the repository's Dockerfile. The tag is by default each chart's appVersion.
image: {repository: fnplane, tag: ""}
# A registry that has the other images of images.txt, under their own names.
mirror: ""

# Each `values` is laid over that chart's own.
controlPlane: {enabled: false, files: [], values: {}}
computePlane: {enabled: false, handoff: "", values: {}}
observability: {enabled: true, values: {}} # Its profile follows from the two above.

addons:
  kaiScheduler:
    enabled: false
    chart: oci://ghcr.io/kai-scheduler/kai-scheduler/kai-scheduler
    version: v0.15.2
    values: {}
  groveOperator:
    enabled: false
    chart: oci://ghcr.io/ai-dynamo/grove/grove-charts
    version: v0.1.0-alpha.11
    values: {config: {topologyAwareScheduling: {enabled: true}}}
