{{- if include "isBundled" . }}
{{- $own := .Values.victoriaMetrics }}
apiVersion: v1
kind: Service
metadata: {name: vmsingle}
spec:
  selector: {app.kubernetes.io/name: vmsingle}
  ports: [{name: http, port: 8428}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: vmsingle}
spec:
  replicas: 1
  serviceName: vmsingle
  selector: {matchLabels: {app.kubernetes.io/name: vmsingle}}
  template:
    metadata: {labels: {app.kubernetes.io/name: vmsingle}}
    spec:
      automountServiceAccountToken: false
      {{- include "pod" . | nindent 6 }}
      containers:
        - name: vmsingle
          {{- include "container" $own | nindent 10 }}
          args: [-storageDataPath=/data/metrics, -retentionPeriod={{ $own.retention }}, "-httpListenAddr=:8428"]
          ports: [{name: http, containerPort: 8428}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $own.storageSize | quote }}}}
        {{- with $own.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
