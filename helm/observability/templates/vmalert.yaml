{{- $backend := .Values.metricsBackend }}
{{- if include "evaluatesAlerts" . }}
apiVersion: v1
kind: ConfigMap
metadata: {name: vmalert}
data:
  rules.yaml: | {{- include "rules" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {name: vmalert}
spec:
  selector: {app.kubernetes.io/name: vmalert}
  ports: [{name: http, port: 8880}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vmalert}
spec:
  replicas: 1
  selector: {matchLabels: {app.kubernetes.io/name: vmalert}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vmalert}
      annotations: {fnplane/config: {{ include "rules" . | sha256sum | quote }}}
    spec:
      automountServiceAccountToken: false
      {{- include "pod" . | nindent 6 }}
      containers:
        - name: vmalert
          {{- include "container" .Values.alerts | nindent 10 }}
          args:
            - -rule=/etc/fnplane/rules.yaml
            - -httpListenAddr=:8880
            - {{ printf "-datasource.url=%s" ($backend.promqlEndpoint | default "http://vmsingle:8428") | quote }}
            {{- if include "isBundled" . }}
            - -remoteWrite.url=http://vmsingle:8428
            - -remoteRead.url=http://vmsingle:8428
            {{- end }}
            {{- if eq $backend.authentication.mode "token" }}
            - -datasource.bearerTokenFile=/etc/fnplane/token
            {{- else if eq $backend.authentication.mode "mtls" }}
            - -datasource.tlsCertFile=/etc/fnplane/tls.crt
            - -datasource.tlsKeyFile=/etc/fnplane/tls.key
            {{- end }}
            {{- if $backend.caSecretName }}
            - -datasource.tlsCAFile=/etc/fnplane/ca.crt
            {{- end }}
            {{- with .Values.alerts.alertmanagerURL }}
            - {{ printf "-notifier.url=%s" . | quote }}
            {{- else }}
            - -notifier.blackhole
            {{- end }}
          ports: [{name: http, containerPort: 8880}]
          readinessProbe: {httpGet: {path: /health, port: http}}
          volumeMounts: [{name: config, mountPath: /etc/fnplane, readOnly: true}]
      volumes:
        - {{ include "configVolume" (list "vmalert" $backend) | indent 10 | trim }}
{{- end }}
