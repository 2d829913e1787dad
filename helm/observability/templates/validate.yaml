{{- $backend := .Values.metricsBackend -}}
{{- $login := $backend.authentication -}}
{{- $endpoints := pick $backend "remoteWriteEndpoint" "promqlEndpoint" -}}

{{- if eq $backend.mode "existing" -}}
  {{- if not $backend.remoteWriteEndpoint -}}
    {{- fail "metricsBackend.remoteWriteEndpoint: the mode `existing` needs it" -}}
  {{- end -}}
{{- else -}}
  {{- range $key, $value := merge (dict "caSecretName" $backend.caSecretName "authentication.mode" (ne $login.mode "none")) $endpoints -}}
    {{- if $value }}{{ fail (printf "metricsBackend.%s: it is only for metricsBackend.mode `existing`" $key) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if ne (eq $login.mode "none") (empty $login.secretName) -}}
  {{- fail "metricsBackend.authentication.secretName: the modes `token` and `mtls` need it, and `none` takes none" -}}
{{- end -}}
{{- range $key, $url := $endpoints -}}
  {{- if and (hasPrefix "http:" $url) (eq $login.mode "mtls") -}}
    {{- fail (printf "metricsBackend.%s: `mtls` needs an https address" $key) -}}
  {{- else if and (hasPrefix "http:" $url) (eq $login.mode "token") (not $backend.allowPlaintext) -}}
    {{- fail (printf "metricsBackend.%s: the token would cross the network in clear. Use https, or metricsBackend.allowPlaintext" $key) -}}
  {{- end -}}
{{- end -}}

{{- if eq $backend.mode "disabled" -}}
  {{- if eq (toString .Values.prometheusOperator.enabled) "false" -}}
    {{- fail "prometheusOperator.enabled: with metricsBackend.mode `disabled`, nothing else would collect" -}}
  {{- else if .Values.collector.tracesEndpoint -}}
    {{- fail "collector.tracesEndpoint: with metricsBackend.mode `disabled`, there is no collector" -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.alerts.alertmanagerURL (not (and .Values.alerts.enabled (or (eq $backend.mode "install") $backend.promqlEndpoint))) -}}
  {{- fail "alerts.alertmanagerURL: it needs alerts.enabled, and the bundled backend or metricsBackend.promqlEndpoint" -}}
{{- end -}}
{{- range $name := list "job" "instance" "namespace" "pod" "node" "service" -}}
  {{- if hasKey $.Values.labels $name }}{{ fail (printf "labels.%s: the monitors set it" $name) }}{{ end -}}
{{- end -}}
{{- if and (include "collects" .) (has "compute" (include "planes" . | fromYamlArray)) (ne .Release.Namespace "monitoring") -}}
  {{- fail "Install this chart with --namespace monitoring, which alone may reach the workers" -}}
{{- end -}}
{{- range $name := list "collector" "victoriaMetrics" "alerts" -}}
  {{- include "withinLimits" (list (printf "%s.resources" $name) (get $.Values $name).resources) -}}
{{- end -}}
