{{- if include "collects" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: nvcf-observability}
---
# This is a ClusterRole because the namespaces to be scraped may not exist yet.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: nvcf-observability}
rules: [{apiGroups: [""], resources: [pods], verbs: [list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nvcf-observability}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nvcf-observability}
subjects: [{kind: ServiceAccount, name: nvcf-observability, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: nvcf-observability}
data:
  collector.yaml: | {{- include "collectorConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: nvcf-observability}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two collectors would write each series twice, and out of order.
  selector: {matchLabels: {app.kubernetes.io/name: nvcf-observability}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nvcf-observability}
      annotations: {fnplane/config: {{ include "collectorConfig" . | sha256sum | quote }}}
    spec:
      serviceAccountName: nvcf-observability
      {{- include "pod" . | nindent 6 }}
      containers:
        - name: collector
          {{- include "container" .Values.collector | nindent 10 }}
          args: [--config=/etc/fnplane/collector.yaml]
          env: [{name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
          ports: [{name: health, containerPort: 13133}, {name: otlp-http, containerPort: 4318}]
          readinessProbe: {httpGet: {path: /, port: health}}
          livenessProbe: {httpGet: {path: /, port: health}, initialDelaySeconds: 30, timeoutSeconds: 5}
          volumeMounts: [{name: config, mountPath: /etc/fnplane, readOnly: true}]
      volumes:
        - {{ include "configVolume" (list "nvcf-observability" .Values.metricsBackend) | indent 10 | trim }}
{{- if .Values.collector.tracesEndpoint }}
---
apiVersion: v1
kind: Service
metadata: {name: nvcf-observability}
spec:
  selector: {app.kubernetes.io/name: nvcf-observability}
  ports: [{name: otlp-http, port: 4318}]
{{- end }}
{{- end }}
