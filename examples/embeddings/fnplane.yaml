name: embeddings
command: python server.py
path: /embed
health: /v2/health/ready
concurrency: 4
maxInstances: 2
env: # These turn off the libraries' usage reports.
  HF_HUB_DISABLE_TELEMETRY: 1
  ORT_DISABLE_TELEMETRY: 1
