{{- $wanted := toString .Values.prometheusOperator.enabled }}
{{- $suits := or (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") (not (include "collects" .)) }}
{{- if and (include "isOn" .) (or (eq $wanted "true") (and (eq $wanted "auto") $suits)) }}
{{- $labels := merge (dict "nvcf.nvidia.com/observability-target" "true") .Values.prometheusOperator.labels }}
{{- range $job, $monitor := include "monitors" . | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $job }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {matchNames: {{ toJson .namespaces }}}
  {{- if .present }}
  selector: {matchExpressions: [{key: {{ .present }}, operator: Exists}]}
  sampleLimit: 1000
  {{- else }}
  selector: {matchLabels: {{ toJson .labels }}}
  {{- end }}
  podMetricsEndpoints:
    - port: {{ .port }}
      interval: {{ $.Values.monitors.interval }}
      relabelings:
        {{- range $label, $source := include "podLabels" . | fromYaml }}
        - {action: replace, targetLabel: {{ $label }}, sourceLabels: [{{ $source }}]}
        {{- end }}
        {{- range $label, $value := merge (dict "job" $job) $.Values.labels }}
        - {action: replace, targetLabel: {{ quote $label }}, replacement: {{ quote $value }}}
        {{- end }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: fnplane
  labels: {{ toJson $labels }}
spec: {{- include "rules" . | nindent 2 }}
{{- end }}
{{- end }}
