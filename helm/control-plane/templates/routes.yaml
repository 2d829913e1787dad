{{- if .Values.ingress.gatewayApi.enabled }}
{{- $api := .Values.ingress.gatewayApi }}
{{- $addons := .Values.addons }}
{{- /* For each route: its Service, namespace and port, its subdomains, and whether the component is enabled. */}}
{{- $http := dict
    "gateway" (list "gateway" "nvcf" .Values.gateway.service.port (list "") .Values.gateway.enabled)
    "nvcfApi" (list "api" "nvcf" 8080 (list "api.") true)
    "nvctApi" (list "nvct-api" "nvcf" 8080 (list "tasks.") true)
    "apiKeys" (list "api-keys" "api-keys" 8080 (list "api-keys.") true)
    "invocation" (list "invocation" "nvcf" 8080 (list "invocation." "*.invocation.") true)
    "llmApiGateway" (list "llm-api-gateway" "nvcf" 8080 (list "llm.") $addons.llm.enabled)
    "vanityGateway" (list "vanity-gateway" "nvcf" 8080 (list "vanity.") $addons.vanityGateway.enabled)
    "sis" (list "api" "sis" 8080 (list "sis.") true)
    "reval" (list "reval" "nvcf" 8080 (list "reval.") true)
    "ess" (list "ess-api" "ess" 8080 (list "ess.") true)
    "nvcfUi" (list "nvcf-ui" "nvcf-ui" 8300 (list "nvcf-ui.") $addons.nvcfUi.enabled) }}
{{- $otherHostnames := list }}
{{- range $key, $to := $http }}
{{- $route := get $api.routes $key }}
{{- if and $route.enabled (index $to 4) }}
{{- $hostnames := list }}
{{- range index $to 3 }}{{ $hostnames = append $hostnames (print . $.Values.global.domain) }}{{ end }}
{{- if and (eq $key "invocation") $.Values.global.functionDomain }}
  {{- $hostnames = append $hostnames (print "*." $.Values.global.functionDomain) | uniq }}
{{- end }}
{{- if not (has $key (list "gateway" "invocation" "llmApiGateway" "vanityGateway")) }}
  {{- $otherHostnames = concat $otherHostnames ($route.hostnames | default $hostnames) }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "plane.metadata" (list $ (index $to 0) (index $to 1)) | nindent 2 }}
spec:
  parentRefs: [{{ include "plane.parent" (list $ "shared" $key) }}]
  hostnames: {{ $route.hostnames | default $hostnames | toJson }}
  rules:
    - backendRefs: [{name: {{ index $to 0 }}, port: {{ index $to 2 }}}]
      # Calls, uploads and logs may stream for hours. The services have limits of their own.
      timeouts: {request: 0s}
{{- end }}
{{- end }}

{{- /* Calls by name on the hosts that do not lead to invocation. A route can list at most 16 hosts. */}}
{{- if $api.routes.invocation.enabled }}
{{- range $index, $hostnames := uniq $otherHostnames | chunk 16 }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "plane.metadata" (list $ (printf "named-calls-%d" $index) "nvcf") | nindent 2 }}
spec:
  parentRefs: [{{ include "plane.parent" (list $ "shared" "invocation") }}]
  hostnames: {{ toJson $hostnames }}
  rules:
    - matches: [{path: {type: PathPrefix, value: /f}}]
      backendRefs: [{name: invocation, port: 8080}]
      timeouts: {request: 0s}
{{- end }}
{{- end }}

{{- $tcp := dict "grpc" (list "nvcf" .Values.grpcproxy.service.port) "nats" (list "nats-system" .Values.nats.service.port) }}
{{- /* The standard channel of Gateway API 1.6 serves only v1, and earlier releases have only v1alpha2. */}}
{{- $version := .Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1/TCPRoute" | ternary "v1" "v1alpha2" }}
{{- range $key, $to := $tcp }}
{{- if (get $api.routes $key).enabled }}
---
apiVersion: gateway.networking.k8s.io/{{ $version }}
kind: TCPRoute
metadata: {{- include "plane.metadata" (list $ $key (index $to 0)) | nindent 2 }}
spec:
  parentRefs: [{{ include "plane.parent" (list $ $key $key) }}]
  rules:
    - backendRefs: [{name: {{ $key }}, port: {{ index $to 1 }}}]
{{- end }}
{{- end }}
{{- end }}

{{- /* (list $ GATEWAY ROUTE): a route's reference to its parent Gateway. */}}
{{- define "plane.parent" -}}
{{- $gateway := get (index . 0).Values.ingress.gatewayApi.gateways (index . 1) }}
{{- if not (and $gateway.name $gateway.namespace) }}
  {{- fail (printf "ingress.gatewayApi.gateways.%s needs a name and a namespace, or routes.%s.enabled must be false." (index . 1) (index . 2)) }}
{{- end }}
{{- $gateway.sectionName | empty | ternary (omit $gateway "sectionName") $gateway | toJson }}
{{- end }}
