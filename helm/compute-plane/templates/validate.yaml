{{- /* The checks that a schema cannot express. The Job in check.yaml then runs the operator's own validation. */ -}}

{{- $plane := .Values.selfManaged -}}
{{- $workload := .Values.agent.workload | default dict -}}

{{- if not (and .Values.clusterID $plane.icmsServiceURL) -}}
  {{- fail "clusterID and selfManaged.icmsServiceURL are needed: give the file of `fnplane cluster register` with --values" -}}
{{- end -}}
{{- if ne .Release.Namespace "nvca-operator" -}}
  {{- fail "Install this chart with --namespace nvca-operator" -}}
{{- end -}}
{{- if .Capabilities.APIVersions.Has "nvcf.nvidia.io/v1" -}}
  {{- range (lookup "nvcf.nvidia.io/v1" "NVCFBackend" "nvca-operator" "").items -}}
    {{- if ne .metadata.name (include "name" $) -}}
      {{- fail (printf "clusterName: this cluster already runs as %s. Is --kube-context right?" .metadata.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- range $key, $url := pick $plane "icmsServiceURL" "essServiceURL" "tasksServiceURL" "revalServiceURL" "natsURL" -}}
  {{- if and (regexMatch "^(http|nats):" $url) (not $plane.allowPlaintext) -}}
    {{- fail (printf "selfManaged.%s: credentials would cross the network in clear. Use TLS, or for development selfManaged.allowPlaintext" $key) -}}
  {{- end -}}
{{- end -}}
{{- with $plane.caBundle -}}
  {{- $whole := regexFindAll `-----BEGIN CERTIFICATE-----\s+MI[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----` . -1 -}}
  {{- if contains "PRIVATE KEY" . -}}
    {{- fail "selfManaged.caBundle: it holds a private key, which every worker could read. Give only certificates" -}}
  {{- else if or (not $whole) (ne (len $whole) (len (regexFindAll "-----BEGIN" . -1))) -}}
    {{- fail "selfManaged.caBundle: it must be whole certificates in PEM. Give a file with --set-file" -}}
  {{- end -}}
{{- end -}}

{{- if and (has "HostIsolation" $plane.clusterAttributes) (has "AccountIsolation" $plane.clusterAttributes) -}}
  {{- fail "selfManaged.clusterAttributes: HostIsolation and AccountIsolation exclude each other" -}}
{{- end -}}
{{- range $plane.featureGateValues -}}
  {{- if has (printf "-%s" .) $plane.featureGateValues -}}
    {{- fail (printf "selfManaged.featureGateValues: %s is both on and off" .) -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $workload "networkPolicy" -}}
  {{- fail "agent.workload.networkPolicy: give it as networkPolicy, at the top" -}}
{{- end -}}
{{- range .Values.agent.volumes -}}
  {{- if eq (empty .hostPath) (empty .claim) -}}
    {{- fail (printf "agent.volumes: %s needs either a hostPath or a claim" .name) -}}
  {{- end -}}
{{- end -}}
{{- include "withinLimits" (list "resources" .Values.resources) -}}
{{- include "withinLimits" (list "agent.resources" .Values.agent.resources) -}}
{{- include "withinLimits" (list "agent.workload.workerResources" $workload.workerResources) -}}
