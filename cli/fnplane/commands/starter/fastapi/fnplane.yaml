# yaml-language-server: $schema=./fnplane.schema.json
name: hello
command: python main.py
path: /predict # Where `fnplane invoke` posts. Its option --path reaches the other routes.
concurrency: 8 # The calls that an instance takes at once.
minInstances: 0 # When it is idle, nothing runs.
maxInstances: 2
startupTimeout: 5m # The time that it has to load the model. Installing the requirements does not count.

# gpu: L40S
