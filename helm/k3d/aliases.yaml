# For a compute cluster: Services with the control plane's in-cluster names, which point at its load balancer.
{apiVersion: v1, kind: Namespace, metadata: {name: nvcf}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway, namespace: nvcf}
spec: {ports: [{port: 8080}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: gateway, namespace: nvcf, labels: {kubernetes.io/service-name: gateway}}
addressType: IPv4
endpoints: [{addresses: [ADDRESS]}]
ports: [{port: 8080}]
---
{apiVersion: v1, kind: Namespace, metadata: {name: nats-system}}
---
apiVersion: v1
kind: Service
metadata: {name: nats, namespace: nats-system}
spec: {ports: [{port: 4222}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: nats, namespace: nats-system, labels: {kubernetes.io/service-name: nats}}
addressType: IPv4
endpoints: [{addresses: [ADDRESS]}]
ports: [{port: 4222}]
