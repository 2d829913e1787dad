# yaml-language-server: $schema=./fnplane.schema.json
name: hello
command: python3 server.py # It runs in a copy of this folder, with the packages of any requirements.txt.
concurrency: 8 # The calls that an instance takes at once.
minInstances: 0 # When it is idle, nothing runs.
maxInstances: 2
startupTimeout: 2m # The time that it has to answer GET /health.

# gpu: H100
# env:
#   GREETING: Welcome
# secrets: [API_TOKEN] # Environment variables, whose values come from your shell, or from envFile.
# envFile: .env
