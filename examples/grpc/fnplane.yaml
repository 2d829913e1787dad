name: grpc
command: .venv/bin/python server.py
path: /grpc
concurrency: 8
