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

{{- define "plane.vaultUrl" -}}
{{ .Values.openbao.existing.url | default (printf "http://%s:8200" (include "plane.host" (list . "openbao-server.vault-system"))) }}
{{- end }}

{{/* How many members of the bundled Cassandra have each row. */}}
{{- define "plane.copies" -}}
{{ min 3 (int .Values.cassandra.replicaCount) }}
{{- end }}

{{/*
Not empty if migration Jobs run before this upgrade. They do not while the bundled Cassandra is down, since this
upgrade may be the one that mends it. A service migrates its own keyspace anyway.
*/}}
{{- define "plane.migrates" -}}
{{- $down := false }}
{{- if and .Release.IsUpgrade (eq .Values.cassandra.mode "bundled") }}
  {{- $down = not (dig "status" "readyReplicas" 0 (lookup "apps/v1" "StatefulSet" "cassandra-system" "cassandra")) }}
  {{- /* `helm template` sees no cluster at all. */}}
  {{- $down = and $down (not (empty (lookup "v1" "Namespace" "" "nvcf"))) }}
{{- end }}
{{- if and .Values.migrations.enabled (not $down) }}true{{ end }}
{{- end }}
