{{- /* Services for the frontends of invocation. NVCF runs each of these as a separate component. */}}
{{ include "plane.service" (list . "grpc" "nvcf" "invocation" "grpc" .Values.grpcproxy.service) }}
{{- if .Values.addons.llm.enabled }}
{{ include "plane.service" (list . "llm-api-gateway" "nvcf" "invocation" "http" (dict "port" 8080)) }}
{{- end }}
{{- if .Values.addons.vanityGateway.enabled }}
{{ include "plane.service" (list . "vanity-gateway" "nvcf" "invocation" "http" (dict "port" 8080)) }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "plane.metadata" (list . "vanity-gateway" "nvcf") | nindent 2 }}
data:
  config.yaml: {{ toYaml .Values.addons.vanityGateway.config | quote }}
{{- end }}
