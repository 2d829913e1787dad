{{- /* They may be there already, to hold a pull secret. They outlive the release, as users' volume claims must. */ -}}
{{- range $name := list "nvca-system" "nvcf-backend" }}
{{- $found := lookup "v1" "Namespace" "" $name }}
{{- if or (not $found) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found) $.Release.Name) }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $name }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
{{- end }}
