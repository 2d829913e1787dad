# Made by `python -m helm.generate` from services/operator/fnplane_operator.
apiVersion: apps/v1
kind: Deployment
metadata: {name: nvca-operator, namespace: nvca-operator}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: nvca-operator}}
  template:
    metadata: {labels: {app.kubernetes.io/name: nvca-operator}}
    spec:
      serviceAccountName: nvca-operator
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: operator
          image: fnplane
          args: [operator]
          env: [{name: FNPLANE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: http}, timeoutSeconds: 5}
          resources: {requests: {cpu: 20m, memory: 128Mi}, limits: {memory: 512Mi}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
