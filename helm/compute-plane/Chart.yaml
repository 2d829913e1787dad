apiVersion: v2
name: fnplane-compute-plane
description: Joins a Kubernetes cluster to an fnplane control plane, with the operator and the agent that it runs
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
