{{- if eq .Values.openbao.mode "bundled" }}
{{- $values := .Values.openbao }}
{{- $members := include "plane.members" (list . "openbao" "vault-system") | fromJsonArray }}
{{- $tls := include "plane.serversUseTls" . }}
{{- $scheme := $tls | empty | ternary "HTTP" "HTTPS" }}
{{- $own := include "plane.host" (list . "$(POD_NAME).openbao-members.vault-system") }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "plane.metadata" (list . "openbao" "vault-system") | nindent 2 }}
data:
  openbao.hcl: |
    storage "raft" {
      path = "/openbao/data"
      {{- if eq (len $members) 1 }}
      performance_multiplier = 1
      {{- else }}
      {{- range $members }}
      retry_join {
        leader_api_addr = "{{ include "plane.openbaoAt" (list $ .) }}"
        {{- if $tls }}
        leader_ca_cert_file = "/config/members-ca.crt"
        {{- end }}
      }
      {{- end }}
      {{- end }}
    }
    listener "tcp" {
      address         = "0.0.0.0:8200"
      cluster_address = "0.0.0.0:8201"
      {{- if $tls }}
      tls_cert_file   = "/config/member.crt"
      tls_key_file    = "/config/member.key"
      {{- else }}
      tls_disable     = true
      {{- end }}
    }
    # A service that read "no key" from a member that lags would make a new one.
    disable_standby_reads = true
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "plane.metadata" (list . "openbao" "vault-system") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "plane.metadata" (list . "fnplane-openbao" "") | nindent 2 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "plane.metadata" (list . "fnplane-openbao" "") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fnplane-openbao}
subjects:
  - {kind: ServiceAccount, name: openbao, namespace: vault-system}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "plane.metadata" (list . "openbao" "vault-system") | nindent 2 }}
spec:
  replicas: {{ $values.replicaCount }}
  serviceName: openbao-members
  podManagementPolicy: Parallel
  # OnDelete, as the leader must be upgraded last, which a StatefulSet cannot ensure. A TLS change can roll in any
  # order.
  updateStrategy: {type: {{ include "plane.changesTls" (list . "openbao" "vault-system") | empty | ternary "OnDelete" "RollingUpdate" }}}
  selector:
    matchLabels: {{- include "plane.selector" (list . "openbao") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "openbao" "server") | nindent 8 }}
      annotations: {fnplane/tls: {{ quote $tls }}}
    spec:
      {{- include "plane.pod" (list . "openbao" $values 100) | nindent 6 }}
      serviceAccountName: openbao
      shareProcessNamespace: true
      containers:
        - name: openbao
          {{- include "plane.container" (list . $values.image $values.resources) | nindent 10 }}
          command: [bao, server, -config=/config/openbao.hcl]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: BAO_RAFT_NODE_ID, value: $(POD_NAME)}
            - {name: BAO_API_ADDR, value: "{{ include "plane.openbaoAt" (list . $own) }}"}
            - {name: BAO_CLUSTER_ADDR, value: "https://{{ $own }}:8201"}
            - {name: HOME, value: /tmp}
          ports:
            - {name: api, containerPort: 8200}
            - {name: raft, containerPort: 8201}
          readinessProbe: {httpGet: {port: api, scheme: {{ $scheme }}, path: "/v1/sys/health?standbyok=true"}, periodSeconds: 3, timeoutSeconds: 10}
          startupProbe: {httpGet: {port: api, scheme: {{ $scheme }}, path: /v1/sys/seal-status}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 300}
          livenessProbe: {tcpSocket: {port: api}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 4}
          volumeMounts:
            - {name: data, mountPath: /openbao/data}
            - {name: config, mountPath: /config}
            - {name: tmp, mountPath: /tmp}
        {{- if $tls }}
        - {{ include "plane.program" (list . "reloader") | indent 10 | trim }}
          args: [/config]
          volumeMounts:
            - {name: config, mountPath: /config}
        {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: openbao}
              {{- if $tls }}
              - secret:
                  name: fnplane-openbao
                  items:
                    {{- range list "member.crt" "member.key" "members-ca.crt" }}
                    - {key: {{ . }}, path: {{ . }}}
                    {{- end }}
              {{- end }}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates: {{- include "plane.claim" (list . $values) | nindent 4 }}
{{ include "plane.service" (list . "openbao-server" "vault-system" "openbao" "api" (dict "port" 8200)) }}
{{ include "plane.service" (list . "openbao-members" "vault-system" "openbao" "api" (dict "port" 8200 "headless" "all")) }}
{{ include "plane.budget" (list . "openbao" "vault-system" $values) }}
{{- end }}
