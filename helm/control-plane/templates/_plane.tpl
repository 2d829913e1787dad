{{/* Helpers that several templates share. A map or a list is returned as JSON. */}}

{{/* The enabled services. Each has `values`, which is its own section merged over `defaults`. */}}
{{- define "plane.services" -}}
{{- $services := .Files.Get "services.yaml" | fromYaml }}
{{- if not .Values.gateway.enabled }}{{ $_ := unset $services "gateway" }}{{ end }}
{{- if not .Values.addons.nvcfUi.enabled }}{{ $_ := unset $services "ui" }}{{ end }}
{{- range $name, $service := $services }}
  {{- $own := get $.Values $service.section }}
  {{- $values := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $own) }}
  {{- /* A disruption budget is replaced and not merged, as minAvailable and maxUnavailable exclude each other. */}}
  {{- with $own.podDisruptionBudget }}{{ $_ := set $values "podDisruptionBudget" . }}{{ end }}
  {{- $_ := merge $service (dict "name" $name "values" $values "port" 8080) }}
{{- end }}
{{- toJson $services }}
{{- end }}

{{/* The host name of a Service: (list $ "api.nvcf") */}}
{{- define "plane.host" -}}
{{ index . 1 }}.svc.{{ (index . 0).Values.global.clusterDomain }}
{{- end }}

{{/* The host names of a StatefulSet's pods: (list $ "nats" "nats-system") */}}
{{- define "plane.members" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}{{ $namespace := index . 2 }}
{{- $hosts := list }}
{{- range until (int (get $root.Values $name).replicaCount) }}
  {{- $hosts = append $hosts (include "plane.host" (list $root (printf "%s-%d.%s-members.%s" $name . $name $namespace))) }}
{{- end }}
{{- toJson $hosts }}
{{- end }}

{{- define "plane.image" -}}
{{- with .Values.global.image -}}
{{ list .registry .repository | compact | join "/" }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}

{{/* Not empty if the bundled servers use TLS. */}}
{{- define "plane.serversUseTls" -}}
{{ if ne .Values.tls.mode "plaintext" }}true{{ end }}
{{- end }}

{{/* (list $ NAME NAMESPACE): not empty if this release turns TLS on or off for a running member of that server. */}}
{{- define "plane.changesTls" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}{{ $differs := "" }}
{{- range (lookup "v1" "Pod" (index . 2) "").items }}
  {{- if eq (dig "metadata" "labels" "app.kubernetes.io/name" "" .) $name }}
    {{- if ne (dig "metadata" "annotations" "fnplane/tls" "" .) (include "plane.serversUseTls" $root) }}{{ $differs = "true" }}{{ end }}
  {{- end }}
{{- end }}
{{- $differs }}
{{- end }}

{{/*
Not empty while a Cassandra ring of several members switches to TLS. The members restart one at a time, so each must
accept both TLS and plain text.
*/}}
{{- define "plane.cassandraAcceptsPlaintext" -}}
{{- $values := .Values.cassandra }}
{{- if and (eq $values.mode "bundled") (include "plane.serversUseTls" .) }}
  {{- $moving := and (gt (int $values.replicaCount) 1) (include "plane.changesTls" (list . "cassandra" "cassandra-system")) }}
  {{- if or $values.acceptPlaintext $moving }}true{{ end }}
{{- end }}
{{- end }}

{{- define "plane.tlsSecret" -}}
{{ if ne .Values.tls.mode "plaintext" }}{{ .Values.tls.existingSecret | default "fnplane-tls" }}{{ end }}
{{- end }}

{{/* The scheme of fnplane's gateway. It is http behind a Gateway API Gateway, which terminates TLS itself. */}}
{{- define "plane.gatewayScheme" -}}
{{ if or (eq .Values.tls.mode "plaintext") .Values.ingress.gatewayApi.enabled }}http{{ else }}https{{ end }}
{{- end }}

{{/* Not empty if the chart creates the ClusterIssuer. */}}
{{- define "plane.hasIssuer" -}}
{{ if and (eq .Values.tls.mode "certManager") (not .Values.tls.certManager.issuerName) }}true{{ end }}
{{- end }}

{{- define "plane.dnsNames" -}}
{{- $domain := .Values.global.domain }}
{{- $names := list $domain (print "*." $domain) (print "*.invocation." $domain) "localhost" }}
{{- with .Values.global.functionDomain }}{{ $names = append $names (print "*." .) }}{{ end }}
{{- range list "gateway.nvcf" "grpc.nvcf" "nats.nats-system" }}
  {{- $names = append $names (include "plane.host" (list $ .)) }}
{{- end }}
{{- concat $names .Values.tls.dnsNames | uniq | toJson }}
{{- end }}

{{- define "plane.busUrl" -}}
{{- if eq .Values.nats.mode "existing" }}
{{- .Values.nats.existing.url }}
{{- else }}
{{- eq .Values.tls.mode "plaintext" | ternary "nats" "tls" }}://
{{- include "plane.host" (list . "nats.nats-system") }}:{{ .Values.nats.service.port }}
{{- end }}
{{- end }}

{{/* (list $ HOST): the URL of the bundled OpenBao at that host. */}}
{{- define "plane.openbaoAt" -}}
http{{ if include "plane.serversUseTls" (index . 0) }}s{{ end }}://{{ index . 1 }}:8200
{{- end }}

{{- define "plane.vaultUrl" -}}
{{- $bundled := include "plane.openbaoAt" (list . (include "plane.host" (list . "openbao-server.vault-system"))) }}
{{- .Values.openbao.existing.url | default $bundled }}
{{- end }}

{{/* The replication factor of the bundled Cassandra. */}}
{{- define "plane.copies" -}}
{{ min 3 (int .Values.cassandra.replicaCount) }}
{{- end }}

{{/*
Not empty if migration Jobs should run before this upgrade. They are skipped if the bundled Cassandra is down, as this
upgrade may be the fix, or if this upgrade turns its TLS on or off. Each service also migrates its keyspace at start-up.
*/}}
{{- define "plane.migrates" -}}
{{- $down := false }}
{{- if and .Release.IsUpgrade (eq .Values.cassandra.mode "bundled") }}
  {{- $down = not (dig "status" "readyReplicas" 0 (lookup "apps/v1" "StatefulSet" "cassandra-system" "cassandra")) }}
  {{- /* Under `helm template`, lookups find nothing, which does not mean that Cassandra is down. */}}
  {{- $down = and $down (not (empty (lookup "v1" "Namespace" "" "nvcf"))) }}
  {{- $down = or $down (include "plane.changesTls" (list . "cassandra" "cassandra-system")) }}
{{- end }}
{{- if and .Values.migrations.enabled (not $down) }}true{{ end }}
{{- end }}
