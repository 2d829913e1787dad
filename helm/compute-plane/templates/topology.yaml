{{- range .Files.Get "files/topology.yaml" | splitList "---\n" }}
{{- $object := fromYaml . }}
{{- $wanted := get $.Values.topology (splitList "." $object.apiVersion | first) | toString }}
{{- $served := $.Capabilities.APIVersions.Has (printf "%s/%s" $object.apiVersion $object.kind) }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") $served) }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
