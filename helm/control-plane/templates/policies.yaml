{{- if .Values.networkPolicies.enabled }}
{{- $services := include "plane.services" . | fromJson }}
{{- range $server, $of := dict "cassandra" (list "cassandra-system" "store" "cql") "openbao" (list "vault-system" "vault" "api") "nats" (list "nats-system" "bus" "nats") }}
{{- if eq (get $.Values $server).mode "bundled" }}
{{- $namespaces := list "nvcf" }}{{/* For the backup pod. */}}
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
      {{- if ne $server "nats" }}{{/* Clusters connect to NATS from anywhere. */}}
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ uniq $namespaces | toJson }}}
      {{- end }}
{{- end }}
{{- end }}

{{- /* A service's own port has no TLS, so callers must use the gateway. Its metrics port has no authentication. */}}
{{- $values := .Values }}
{{- $onlyByGateway := and $values.gateway.enabled (eq (include "plane.gatewayScheme" .) "https") }}
{{- $namespaces := list }}
{{- range $services }}{{ $namespaces = append $namespaces .namespace }}{{ end }}
{{- range $name, $service := omit $services "gateway" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "plane.metadata" (list $ $name $service.namespace) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "plane.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      {{- if $onlyByGateway }}
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ uniq $namespaces | toJson }}}
          podSelector:
            matchLabels: {app.kubernetes.io/part-of: fnplane}
        {{- range $values.networkPolicies.callers }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- if eq $name "invocation" }}
    - ports: [{port: grpc}]
    {{- end }}
    - ports: [{port: metrics}]
      from:
        {{- range append ($values.networkPolicies.scrapers | default list) "monitoring" | uniq }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}
