name: websocket
command: .venv/bin/python server.py
path: /add
health: /v2/health/ready
concurrency: 16
