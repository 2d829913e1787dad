{{- if .Values.dashboards.enabled }}
{{- range include "planes" . | fromYamlArray }}
{{- range $path, $_ := $.Files.Glob (printf "dashboards/%s-*.json" .) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: fnplane-{{ base $path | trimSuffix ".json" }}
  labels: {{ toJson $.Values.dashboards.labels }}
data:
  fnplane-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | toJson }}
{{- end }}
{{- end }}
{{- end }}
