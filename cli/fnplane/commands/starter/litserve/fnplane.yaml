# yaml-language-server: $schema=./fnplane.schema.json
name: hello
command: python server.py
path: /predict
concurrency: 16 # Twice max_batch_size in server.py, so that one batch fills while another runs.
minInstances: 0 # When it is idle, nothing runs.
maxInstances: 2
startupTimeout: 5m # The time that it has to load the model. Installing the requirements does not count.

# gpu: L40S
