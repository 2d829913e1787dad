apiVersion: v2
name: fnplane-observability
description: Collects the metrics of fnplane's control and compute planes, with dashboards and alert rules
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
