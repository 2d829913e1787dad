{{- /* These ports have no TLS, and gossip has no login. */}}
{{- if .Values.networkPolicies.enabled }}
{{- $services := include "plane.services" . | fromJson }}
{{- range $server, $of := dict "cassandra" (list "cassandra-system" "store" "cql") "openbao" (list "vault-system" "vault" "api") "nats" (list "nats-system" "bus" "nats") }}
{{- if eq (get $.Values $server).mode "bundled" }}
{{- $namespaces := list }}
{{- range $services }}{{ if has (index $of 1) .uses }}{{ $namespaces = append $namespaces .namespace }}{{ end }}{{ end }}
{{- if and (eq $server "openbao") (include "plane.hasIssuer" $) }}
  {{- $namespaces = append $namespaces $.Values.tls.certManager.namespace }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "plane.metadata" (list $ $server (index $of 0)) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "plane.selector" (list $ $server) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
    - ports: [{port: {{ index $of 2 }}}]
      {{- if ne $server "nats" }}{{/* Clusters dial NATS from anywhere. */}}
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ uniq $namespaces | toJson }}}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
