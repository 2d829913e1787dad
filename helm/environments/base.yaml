# Each other file here is one cluster's environment, and overrides these defaults. Paths are relative to helm/.
kubeContext: ""

# Your build of the repository's Dockerfile. The tag is by default each chart's appVersion.
image: {repository: fnplane, tag: ""}
# A registry that mirrors the images in images.txt, under their original names.
mirror: ""

# Each `values` overrides that chart's own values.
controlPlane: {enabled: false, files: [], values: {}}
computePlane: {enabled: false, handoff: "", values: {}}
observability: {enabled: true, values: {}} # Its profile is derived from the two settings above.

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
