apiVersion: v2
name: fnplane-control-plane
description: The services of fnplane, with Cassandra, NATS and OpenBao either bundled or your own
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
annotations:
  # The installed versions that this one can upgrade. templates/receipt.yaml refuses any other.
  fnplane/upgrades-from: ">=0.1.0-0 <0.3.0-0"
