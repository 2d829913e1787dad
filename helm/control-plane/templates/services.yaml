{{- range $name, $service := include "plane.services" . | fromJson }}
{{- $values := include "plane.withBlobAffinity" (list $ $service) | fromJson }}
{{- $namespace := $service.namespace }}
{{- $settings := include "plane.settings" (list $ $service) | fromJson }}
{{- $volumes := include "plane.volumes" (list $ $service $settings) | fromJson }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "plane.metadata" (list $ $name $namespace) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "plane.metadata" (list $ $name $namespace) | nindent 2 }}
spec:
  replicas: {{ $values.replicaCount }}
  strategy:
    rollingUpdate: {{ toJson $values.strategy }}
  selector:
    matchLabels: {{- include "plane.selector" (list $ $name) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list $ $name (eq $name "gateway" | ternary "gateway" "control-plane")) | nindent 8 }}
        {{- if include "plane.staysWithBlobs" (list $ $service) }}
        fnplane/mounts: blobs
        {{- end }}
      {{- with $values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "plane.pod" (list $ $name $values 10001) | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add $values.preStopSeconds $values.shutdownSeconds 15 }}
      containers:
        - name: {{ $name }}
          args: [serve, {{ $name }}]
          {{- include "plane.container" (list $ (include "plane.image" $) $values.resources) | nindent 10 }}
          env: {{- include "plane.env" $settings | trim | nindent 12 }}
          {{- with $values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $service.port }}}
            {{- with $settings.FNPLANE_METRICS_PORT }}
            - {name: metrics, containerPort: {{ . }}}
            {{- end }}
            {{- if eq $name "invocation" }}
            - {name: grpc, containerPort: 10081}
            {{- end }}
          {{- /*
          The gateway gets a TCP probe: its /health covers the whole control plane, but it is useful while any service
          is up.
          */}}
          {{- $alive := eq $name "gateway" | ternary "tcpSocket: {port: http}" "httpGet: {port: http, path: /health}" }}
          startupProbe: { {{- $alive }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 300}
          livenessProbe: { {{- $alive }}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 4}
          readinessProbe: { {{- $alive | replace "/health" "/ready" }}, periodSeconds: 3, timeoutSeconds: 10, failureThreshold: 4}
          {{- with $values.preStopSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
      {{- include "plane.mounts" (list $volumes $values) | indent 6 }}
{{- range $service.names }}
{{ include "plane.service" (list $ . $namespace $name "http" ($values.service | default (dict "port" $service.port))) }}
{{- end }}
{{ include "plane.budget" (list $ $name $namespace $values) }}
{{- end }}
