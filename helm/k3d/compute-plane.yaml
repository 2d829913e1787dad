# For a laptop. Functions' images are imported into the nodes, and are in no registry.
agent: {workload: {imagePullPolicy: IfNotPresent}}
