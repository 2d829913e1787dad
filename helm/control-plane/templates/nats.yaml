{{- if eq .Values.nats.mode "bundled" }}
{{- $values := .Values.nats }}
{{- $tls := include "plane.tlsSecret" . }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "plane.metadata" (list . "nats" "nats-system") | nindent 2 }}
data:
  nats.conf: |
    server_name: $POD_NAME
    http_port: 8222
    include login.conf
    {{- if $tls }}
    tls {cert_file: /config/tls.crt, key_file: /config/tls.key, timeout: 5}
    {{- end }}
    # Even alone, since a running server can gain routes but not a cluster port.
    cluster {
      name: fnplane
      port: 6222
      # Clients cannot reach a pod's address.
      no_advertise: true
      include routes.conf
    }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "plane.metadata" (list . "nats" "nats-system") | nindent 2 }}
  annotations: {fnplane/tls-secret: {{ quote $tls }}}
spec:
  replicas: {{ $values.replicaCount }}
  serviceName: nats-members
  podManagementPolicy: Parallel
  # A restart aborts the calls in flight, so an upgrade restarts the members only if the TLS Secret changes.
  {{- $mounted := lookup "apps/v1" "StatefulSet" "nats-system" "nats" | dig "metadata" "annotations" "fnplane/tls-secret" $tls }}
  updateStrategy: {type: {{ eq $mounted $tls | ternary "OnDelete" "RollingUpdate" }}}
  selector:
    matchLabels: {{- include "plane.selector" (list . "nats") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "nats" "server") | nindent 8 }}
    spec:
      {{- include "plane.pod" (list . "nats" $values 10001) | nindent 6 }}
      automountServiceAccountToken: false
      shareProcessNamespace: true
      containers:
        - name: nats
          {{- include "plane.container" (list . $values.image $values.resources) | nindent 10 }}
          command: [nats-server, --config, /config/nats.conf]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          readinessProbe: {httpGet: {port: monitor, path: /healthz}, periodSeconds: 3, timeoutSeconds: 10}
          livenessProbe: {httpGet: {port: monitor, path: /healthz}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 4}
          volumeMounts:
            - {name: config, mountPath: /config}
        - {{ include "plane.program" (list . "reloader") | indent 10 | trim }}
          args: [/config]
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: nats}
              - secret: {name: fnplane-nats}
              {{- with $tls }}
              - secret: {name: {{ quote . }}}
              {{- end }}
{{ include "plane.service" (list . "nats" "nats-system" "nats" "nats" $values.service) }}
{{ include "plane.service" (list . "nats-members" "nats-system" "nats" "cluster" (dict "port" 6222 "headless" "all")) }}
{{ include "plane.budget" (list . "nats" "nats-system" $values) }}
{{- end }}
