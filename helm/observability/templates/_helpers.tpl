{{/* Helpers return a list or a mapping as YAML. A boolean helper returns "" for false. */}}

{{- define "planes" -}}
{{- $profile := .Values.observability.profile -}}
{{- eq $profile "all" | ternary (list "control" "compute") (without (list $profile) "disabled") | toYaml -}}
{{- end -}}

{{- define "isOn" -}}
{{- if ne .Values.observability.profile "disabled" }}yes{{ end -}}
{{- end -}}

{{- define "collects" -}}
{{- if ne .Values.metricsBackend.mode "disabled" }}{{ include "isOn" . }}{{ end -}}
{{- end -}}

{{- define "isBundled" -}}
{{- if eq .Values.metricsBackend.mode "install" }}{{ include "isOn" . }}{{ end -}}
{{- end -}}

{{- define "evaluatesAlerts" -}}
{{- if and .Values.alerts.enabled (or (include "isBundled" .) .Values.metricsBackend.promqlEndpoint) }}{{ include "isOn" . }}{{ end -}}
{{- end -}}

{{/* The pods to scrape, by job. The collector's configuration and the PodMonitors are both built from this. */}}
{{- define "monitors" -}}
{{- $planes := include "planes" . | fromYamlArray -}}
{{- if has "control" $planes }}
fnplane-control:
  namespaces: [nvcf, sis, ess, api-keys, nvcf-ui]
  labels: {app.kubernetes.io/part-of: fnplane, app.kubernetes.io/component: control-plane}
  port: metrics
{{- end }}
{{- if has "compute" $planes }}
fnplane-operator: {namespaces: [nvca-operator], labels: {app.kubernetes.io/name: nvca-operator}, port: http}
fnplane-agent: {namespaces: [nvca-system], labels: {app.kubernetes.io/name: nvca}, port: http}
fnplane-workers: {namespaces: [nvcf-backend], present: icms-request-id, port: worker-metrics}
{{- if .Values.monitors.dcgm.enabled }}
dcgm: {namespaces: [{{ .Values.monitors.dcgm.namespace | quote }}], labels: {app: nvidia-dcgm-exporter}, port: metrics}
{{- end }}
{{- end }}
{{- end -}}

{{/* The labels that a series takes from its pod. */}}
{{- define "podLabels" -}}
pod: __meta_kubernetes_pod_name
node: __meta_kubernetes_pod_node_name
service: __meta_kubernetes_pod_label_app_kubernetes_io_name
{{- end -}}

{{- define "rules" -}}
{{- $groups := list -}}
{{- range include "planes" . | fromYamlArray -}}
  {{- $groups = concat $groups ($.Files.Get (printf "rules/%s.yaml" .) | fromYaml).groups -}}
{{- end -}}
{{- toYaml (dict "groups" $groups) -}}
{{- end -}}

{{/* The pod fields that the collector, VictoriaMetrics and vmalert share. */}}
{{- define "pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{ toYaml (pick .Values "imagePullSecrets" "nodeSelector" "tolerations") }}
{{- end -}}

{{- define "container" -}}
image: {{ .image | quote }}
resources: {{ toJson .resources }}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end -}}

{{/* (ConfigMap's name, metricsBackend): the volume for /etc/fnplane. Its files are updated in place. */}}
{{- define "configVolume" -}}
{{- $backend := index . 1 -}}
name: config
projected:
  sources:
    - configMap: {name: {{ index . 0 }}}
    {{- if eq $backend.authentication.mode "token" }}
    - secret: {name: {{ $backend.authentication.secretName | quote }}, items: [{key: token, path: token}]}
    {{- else if eq $backend.authentication.mode "mtls" }}
    - secret:
        name: {{ $backend.authentication.secretName | quote }}
        items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
    {{- end }}
    {{- with $backend.caSecretName }}
    - secret: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
{{- end -}}
