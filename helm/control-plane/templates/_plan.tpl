{{/* The JSON value of FNPLANE_PLAN, which tells `prepare` and `renew` which Secrets and certificates to create. */}}
{{- define "plane.plan" -}}
{{- $values := .Values }}
{{- $services := include "plane.services" . | fromJson }}
{{- $holders := dict "backup" "nvcf" }}
{{- range $name, $service := $services }}{{ $_ := set $holders $name $service.namespace }}{{ end }}
{{- $trusting := values $holders | uniq | sortAlpha }}
{{- $_ := set $holders "nats" "nvcf" }}
{{- $servers := dict }}
{{- range $server, $namespace := dict "cassandra" "cassandra-system" "nats" "nats-system" "openbao" "vault-system" }}
  {{- if eq (get $values $server).mode "bundled" }}
    {{- $_ := set $holders $server $namespace }}
    {{- $hosts := list (include "plane.host" (list $ (printf "*.%s-members.%s" $server $namespace))) }}
    {{- /* NATS needs no name for its clients here, because it serves them the control plane's public certificate. */}}
    {{- with get (dict "cassandra" "cassandra" "openbao" "openbao-server") $server }}
      {{- $hosts = append $hosts (include "plane.host" (list $ (print . "." $namespace))) }}
    {{- end }}
    {{- if include "plane.serversUseTls" $ }}{{ $_ := set $servers $server $hosts }}{{ end }}
  {{- end }}
{{- end }}

{{- $dialsGateway := and $values.addons.nvcfUi.enabled (eq (include "plane.gatewayScheme" .) "https") }}
{{- $mounting := dict "nvcf" ($dialsGateway | ternary (include "plane.host" (list . "gateway.nvcf")) "") }}
{{- $routes := list }}
{{- if eq $values.nats.mode "bundled" }}
  {{- $_ := set $mounting "nats-system" (include "plane.host" (list . "nats.nats-system")) }}
  {{- range include "plane.members" (list . "nats" "nats-system") | fromJsonArray }}{{ $routes = append $routes (print . ":6222") }}{{ end }}
{{- end }}
{{- $openbaoSigns := and (eq $values.openbao.mode "bundled") (not (empty (include "plane.hasIssuer" .))) }}
{{- $plan := dict
    "namespace" .Release.Namespace
    "holders" $holders
    "trusting" $trusting
    "pullSecrets" $values.global.imagePullSecrets
    "cassandraHosts" (join "," $values.cassandra.existing.hosts | default (include "plane.host" (list . "cassandra.cassandra-system")))
    "cassandraSecret" $values.cassandra.existing.secretName
    "openbaoSecret" $values.openbao.existing.secretName
    "natsRoutes" $routes
    "tls" (dict
      "mode" $values.tls.mode
      "secret" (include "plane.tlsSecret" .)
      "namespaces" $mounting
      "names" (concat (include "plane.dnsNames" . | fromJsonArray) $values.tls.ipAddresses)
      "ownAuthority" (or (eq $values.tls.mode "selfSigned") $openbaoSigns)
      "servers" $servers
      "issuerNamespace" (ternary $values.tls.certManager.namespace "" $openbaoSigns)
      "trustBundle" $values.tls.trustBundle) }}
{{- toJson $plan }}
{{- end }}
