# For a laptop. k3s gives each LoadBalancer its port on the node, and k3d publishes two of them on loopback.
apikeys: {openAdmin: true}
gateway: {service: {type: LoadBalancer}}
grpcproxy: {service: {type: LoadBalancer}}
nats: {service: {type: LoadBalancer}}
