name: embeddings
command: .venv/bin/python server.py
path: /embed
health: /v2/health/ready
concurrency: 4
maxInstances: 2
