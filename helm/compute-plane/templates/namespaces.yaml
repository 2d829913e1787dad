{{- /*
These namespaces may exist already, to hold a pull secret. They outlive the release, to keep users' volume claims.
*/ -}}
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
