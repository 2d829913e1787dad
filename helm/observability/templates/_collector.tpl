{{- define "collectorConfig" -}}
{{- $backend := .Values.metricsBackend -}}
{{- $mode := $backend.authentication.mode -}}
{{- $traces := .Values.collector.tracesEndpoint -}}
extensions:
  health_check: {endpoint: "${env:POD_IP}:13133"}
  {{- if eq $mode "token" }}
  bearertokenauth: {filename: /etc/fnplane/token}
  {{- end }}
receivers:
  {{- if $traces }}
  otlp: {protocols: {http: {endpoint: "${env:POD_IP}:4318"}}}
  {{- end }}
  prometheus:
    config:
      global: {scrape_interval: {{ .Values.monitors.interval }}}
      scrape_configs:
        {{- range $job, $monitor := include "monitors" . | fromYaml }}
        {{- $selector := compact (list .present) }}
        {{- range $key, $value := .labels }}{{ $selector = append $selector (printf "%s=%s" $key $value) }}{{ end }}
        - job_name: {{ $job }}
          {{- if .present }}
          sample_limit: 1000 # A worker shares its network with a tenant's container.
          {{- end }}
          kubernetes_sd_configs:
            - role: pod
              namespaces: {names: {{ toJson .namespaces }}}
              selectors: [{role: pod, label: {{ join "," $selector | quote }}, field: status.phase=Running}]
          relabel_configs:
            - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: {{ .port }}}
            - {target_label: namespace, source_labels: [__meta_kubernetes_namespace]}
            {{- range $label, $source := include "podLabels" . | fromYaml }}
            - {target_label: {{ $label }}, source_labels: [{{ $source }}]}
            {{- end }}
            {{- range $label, $value := $.Values.labels }}
            - {target_label: {{ quote $label }}, replacement: {{ quote $value }}}
            {{- end }}
        {{- end }}
processors:
  memory_limiter: {check_interval: 1s, limit_percentage: 80, spike_limit_percentage: 20}
  batch: {}
exporters:
  prometheus_remote_write:
    http:
      endpoint: {{ $backend.remoteWriteEndpoint | default "http://vmsingle:8428/api/v1/write" | replace "$" "$$" | quote }}
      {{- if eq $mode "token" }}
      auth: {authenticator: bearertokenauth}
      {{- end }}
      {{- if or $backend.caSecretName (eq $mode "mtls") }}
      tls:
        {{- if $backend.caSecretName }}
        ca_file: /etc/fnplane/ca.crt
        {{- end }}
        {{- if eq $mode "mtls" }}
        cert_file: /etc/fnplane/tls.crt
        key_file: /etc/fnplane/tls.key
        reload_interval: 5m
        {{- end }}
      {{- end }}
    # The series keep the names and labels that they were scraped with.
    translation_strategy: UnderscoreEscapingWithoutSuffixes
    disable_scope_info: true
    target_info: {enabled: false}
  {{- with $traces }}
  otlp_http: {endpoint: {{ replace "$" "$$" . | quote }}}
  {{- end }}
service:
  extensions: [health_check{{ if eq $mode "token" }}, bearertokenauth{{ end }}]
  pipelines:
    metrics: {receivers: [prometheus], processors: [memory_limiter, batch], exporters: [prometheus_remote_write]}
    {{- if $traces }}
    traces: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [otlp_http]}
    {{- end }}
{{- end -}}
