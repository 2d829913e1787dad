name: echo
command: python3 server.py
path: /echo
health: /v2/health/ready
concurrency: 16
maxInstances: 4
