name: streaming
command: python3 server.py
path: /stream
health: /v2/health/ready
concurrency: 16
