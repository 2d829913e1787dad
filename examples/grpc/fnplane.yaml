name: grpc
command: python server.py
path: /grpc
concurrency: 8
