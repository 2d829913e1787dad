{{/*
The services' FNPLANE_ environment variables, as JSON. Secrets are not included: `prepare` provides those as files.
*/}}

{{/* The settings that a service and its migration Job share. */}}
{{- define "plane.commonSettings" -}}
{{- /* Within the cluster, services reach each other without TLS, behind network policies. */}}
{{- dict "FNPLANE_SECRETS_DIR" "/secrets" "FNPLANE_CA_FILE" "/trust/bundle.pem" "FNPLANE_ALLOW_PLAINTEXT" true | toJson }}
{{- end }}

{{- define "plane.storeSettings" -}}
{{- if eq .Values.cassandra.mode "bundled" }}
  {{- $replication := dict "class" "NetworkTopologyStrategy" "datacenter1" (include "plane.copies" . | int) }}
  {{- dict "FNPLANE_STORE_REPLICATION" $replication "FNPLANE_STORE_TLS" (include "plane.serversUseTls" . | eq "true") | toJson }}
{{- else }}
  {{- with .Values.cassandra.existing }}
  {{- dict "FNPLANE_STORE_REPLICATION" .replication "FNPLANE_STORE_TLS" .tls "FNPLANE_STORE_DATACENTER" .datacenter
      "FNPLANE_STORE_KEYSPACE_PREFIX" .keyspacePrefix | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (list $ SERVICE): the settings with which the service reaches the vault. */}}
{{- define "plane.vaultSettings" -}}
{{- $root := index . 0 }}{{ $existing := $root.Values.openbao.existing }}
{{- $settings := dict "FNPLANE_VAULT" (include "plane.vaultUrl" $root) }}
{{- if eq $root.Values.openbao.mode "existing" }}
  {{- $_ := merge $settings (dict "FNPLANE_VAULT_MOUNT" $existing.mount "FNPLANE_VAULT_PREFIX" $existing.prefix
      "FNPLANE_VAULT_NAMESPACE" $existing.namespace "FNPLANE_VAULT_LOGIN_MOUNT" $existing.loginMount) }}
{{- end }}
{{- if not $existing.secretName }}
  {{- $_ := merge $settings (dict "FNPLANE_VAULT_KUBERNETES_ROLE" (index . 1).name
      "FNPLANE_VAULT_KUBERNETES_TOKEN_FILE" "/identity/token") }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* (list $ SERVICE): the token issuers that the service trusts. */}}
{{- define "plane.issuers" -}}
{{- $values := (index . 0).Values }}
{{- $jwt := and (eq (index . 1).name "tasks") (ne $values.nvctApi.jwt.issuerUri "") | ternary $values.nvctApi.jwt $values.api.jwt }}
{{- $issuers := $values.global.trustedIssuers }}
{{- if $jwt.issuerUri }}
  {{- $issuers = append $issuers (dict "issuer" $jwt.issuerUri "audience" $jwt.audience "jwks_url" ($jwt.jwkSetUri | default nil)) }}
{{- end }}
{{- toJson $issuers }}
{{- end }}

{{/* (list $ SERVICE): the settings that are specific to this service. */}}
{{- define "plane.ownSettings" -}}
{{- $root := index . 0 }}{{ $name := (index . 1).name }}{{ $values := $root.Values }}
{{- $proxies := $values.global.podNetworks }}
{{- if eq $name "gateway" }}
  {{- $proxies = $values.gateway.trustedProxies | default ($values.ingress.gatewayApi.enabled | ternary $proxies list) }}
{{- end }}
FNPLANE_TRUSTED_PROXIES: {{ join "," $proxies | quote }}
{{- if eq $name "apikeys" }}
FNPLANE_OPEN_ADMIN: {{ $values.apikeys.openAdmin }}
{{- else if eq $name "api" }}
  {{- with $values.api.baseImage }}
FNPLANE_BASE_IMAGE: {{ quote . }}
  {{- end }}
  {{- with $values.api.basePython }}
FNPLANE_BASE_PYTHON: {{ quote . }}
  {{- end }}
{{- else if eq $name "icms" }}
FNPLANE_AGENT_BUS: {{ $values.global.workerEndpoints.nats | default (include "plane.busUrl" $root) | quote }}
{{- else if eq $name "invocation" }}
FNPLANE_GRPC_PORT: 10081
FNPLANE_TLS_GRPC_ONLY: true
  {{- with $values.invocation.workers }}
FNPLANE_WORKERS: {{ . }}
  {{- end }}
FNPLANE_FUNCTION_DOMAIN: {{ $values.global.functionDomain | default (print "invocation." $values.global.domain) | quote }}
FNPLANE_DOORS: http,grpc{{ if $values.addons.llm.enabled }},llm{{ end }}{{ if $values.addons.vanityGateway.enabled }},vanity{{ end }}
  {{- if $values.addons.vanityGateway.enabled }}
FNPLANE_VANITY_FILE: /vanity/config.yaml
  {{- end }}
{{- else if eq $name "gateway" }}
FNPLANE_DOMAIN: {{ quote $values.global.domain }}
  {{- if $values.addons.nvcfUi.enabled }}
FNPLANE_UI_URL: http://{{ include "plane.host" (list $root "nvcf-ui.nvcf-ui") }}:8300
  {{- end }}
{{- else if eq $name "ui" }}
FNPLANE_OPEN_ADMIN: {{ $values.apikeys.openAdmin }}
FNPLANE_SERVER: {{ include "plane.gatewayScheme" $root }}://{{ include "plane.host" (list $root "gateway.nvcf") }}:{{ $values.gateway.service.port }}
{{- end }}
{{- end }}

{{/* (list $ SERVICE): not empty if the service serves TLS with the control plane's certificate. */}}
{{- define "plane.hasCertificate" -}}
{{- $root := index . 0 }}{{ $name := (index . 1).name }}
{{- if and (eq $name "invocation") (include "plane.tlsSecret" $root) }}true{{ end }}
{{- if and (eq $name "gateway") (eq (include "plane.gatewayScheme" $root) "https") }}true{{ end }}
{{- end }}

{{/* (list $ SERVICE): the settings of the backends that the service uses. */}}
{{- define "plane.backendSettings" -}}
{{- $root := index . 0 }}{{ $uses := (index . 1).uses }}{{ $settings := dict }}
{{- if has "store" $uses }}{{ $_ := merge $settings (include "plane.storeSettings" $root | fromJson) }}{{ end }}
{{- if has "vault" $uses }}{{ $_ := merge $settings (include "plane.vaultSettings" . | fromJson) }}{{ end }}
{{- if has "bus" $uses }}{{ $_ := set $settings "FNPLANE_BUS" (include "plane.busUrl" $root) }}{{ end }}
{{- if has "blobs" $uses }}{{ $_ := set $settings "FNPLANE_BLOBS" ($root.Values.blobs.url | default "/blobs") }}{{ end }}
{{- toJson $settings }}
{{- end }}

{{/* (list $ SERVICE): all of the service's settings, including those from `env` in the values. */}}
{{- define "plane.settings" -}}
{{- $root := index . 0 }}{{ $service := index . 1 }}{{ $values := $root.Values }}
{{- $settings := merge (include "plane.commonSettings" $root | fromJson) (include "plane.ownSettings" . | fromYaml) }}
{{- $_ := merge $settings (dict "FNPLANE_HOST" "0.0.0.0" "FNPLANE_PORT" $service.port "HOME" "/tmp"
    "FNPLANE_SHUTDOWN_SECONDS" $service.values.shutdownSeconds "FNPLANE_TRUSTED_ISSUERS" (include "plane.issuers" .)) }}
{{- range $name, $peer := omit ($root.Files.Get "services.yaml" | fromYaml) "autoscaler" "gateway" "ui" }}
  {{- $host := include "plane.host" (list $root (printf "%s.%s" (first $peer.names) $peer.namespace)) }}
  {{- $_ := set $settings (printf "FNPLANE_%s_URL" (upper $name)) (printf "http://%s:8080" $host) }}
{{- end }}
{{- $_ := merge $settings (include "plane.backendSettings" . | fromJson) }}
{{- if ne $service.name "gateway" }}{{ $_ := set $settings "FNPLANE_METRICS_PORT" 9464 }}{{ end }}
{{- if include "plane.hasCertificate" . }}
  {{- $_ := merge $settings (dict "FNPLANE_TLS_CERT" "/tls/tls.crt" "FNPLANE_TLS_KEY" "/tls/tls.key") }}
{{- end }}
{{- with $values.global.observability.tracing.endpoint }}{{ $_ := set $settings "OTEL_EXPORTER_OTLP_ENDPOINT" . }}{{ end }}
{{- $given := dict }}
{{- range $source := list "global" "defaults" $service.section }}
  {{- range $name, $value := (get $values $source).env }}
    {{- if hasKey $settings $name }}
      {{- fail (printf "%s.env.%s: the chart sets this from its other values." $source $name) }}
    {{- end }}
    {{- $_ := set $given $name $value }}
  {{- end }}
{{- end }}
{{- merge $settings $given | toJson }}
{{- end }}
