name: websocket
command: python server.py
path: /add
health: /v2/health/ready
concurrency: 16
