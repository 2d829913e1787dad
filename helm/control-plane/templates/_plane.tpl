{{/* What several templates need to know. Those that give a map or a list give it as JSON. */}}

{{/* The services that are switched on, each with its `values`: its own section, laid over `defaults`. */}}
{{- define "plane.services" -}}
{{- $services := .Files.Get "services.yaml" | fromYaml }}
{{- if not .Values.gateway.enabled }}{{ $_ := unset $services "gateway" }}{{ end }}
{{- if not .Values.addons.nvcfUi.enabled }}{{ $_ := unset $services "ui" }}{{ end }}
{{- range $name, $service := $services }}
  {{- $own := get $.Values $service.section }}
  {{- $values := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy $own) }}
  {{- /* A budget is taken whole, since its two forms exclude each other. */}}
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

{{/* (list $ NAME NAMESPACE): not empty if a running member of that server differs from this release in using TLS. */}}
{{- define "plane.changesTls" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}{{ $differs := "" }}
{{- range (lookup "v1" "Pod" (index . 2) "").items }}
  {{- if eq (dig "metadata" "labels" "app.kubernetes.io/name" "" .) $name }}
    {{- if ne (dig "metadata" "annotations" "fnplane/tls" "" .) (include "plane.serversUseTls" $root) }}{{ $differs = "true" }}{{ end }}
  {{- end }}
{{- end }}
{{- $differs }}
{{- end }}

{{/* Not empty while a ring of several members moves to TLS. They restart one at a time, so each must accept both. */}}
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

{{/* Behind a Gateway, which ends TLS itself, ours is one more plain backend. */}}
{{- define "plane.gatewayScheme" -}}
{{ if or (eq .Values.tls.mode "plaintext") .Values.ingress.gatewayApi.enabled }}http{{ else }}https{{ end }}
{{- end }}

{{/* Not empty if the chart makes the ClusterIssuer. */}}
{{- define "plane.hasIssuer" -}}
{{ if and (eq .Values.tls.mode "certManager") (not .Values.tls.certManager.issuerName) }}true{{ end }}
{{- end }}

{{- define "plane.dnsNames" -}}
{{- $domain := .Values.global.domain }}
{{- $names := list $domain (print "*." $domain) (print "*.invocation." $domain) "localhost" }}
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

{{/* (list $ HOST): the bundled OpenBao at that host. */}}
{{- define "plane.openbaoAt" -}}
http{{ if include "plane.serversUseTls" (index . 0) }}s{{ end }}://{{ index . 1 }}:8200
{{- end }}

{{- define "plane.vaultUrl" -}}
{{- $bundled := include "plane.openbaoAt" (list . (include "plane.host" (list . "openbao-server.vault-system"))) }}
{{- .Values.openbao.existing.url | default $bundled }}
{{- end }}

{{/* How many members of the bundled Cassandra have each row. */}}
{{- define "plane.copies" -}}
{{ min 3 (int .Values.cassandra.replicaCount) }}
{{- end }}

{{/*
Not empty if migration Jobs run before this upgrade. They do not while the bundled Cassandra is down, since this
upgrade may be the one that mends it, nor if this upgrade turns its TLS on or off. A service migrates its own keyspace anyway.
*/}}
{{- define "plane.migrates" -}}
{{- $down := false }}
{{- if and .Release.IsUpgrade (eq .Values.cassandra.mode "bundled") }}
  {{- $down = not (dig "status" "readyReplicas" 0 (lookup "apps/v1" "StatefulSet" "cassandra-system" "cassandra")) }}
  {{- /* `helm template` sees no cluster at all. */}}
  {{- $down = and $down (not (empty (lookup "v1" "Namespace" "" "nvcf"))) }}
  {{- $down = or $down (include "plane.changesTls" (list . "cassandra" "cassandra-system")) }}
{{- end }}
{{- if and .Values.migrations.enabled (not $down) }}true{{ end }}
{{- end }}
