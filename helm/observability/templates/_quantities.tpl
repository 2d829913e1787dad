{{/* Copied by `python -m helm.generate`. */}}
{{- define "number" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18
  "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 -}}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) -}}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) -}}
{{- end -}}

{{/* (the value's path, resources): fails if a resource request is above its limit. */}}
{{- define "withinLimits" -}}
{{- $given := index . 1 | default dict -}}
{{- range $name, $limit := $given.limits -}}
  {{- if gt (include "number" (dig "requests" $name 0 $given) | float64) (include "number" $limit | float64) -}}
    {{- fail (printf "%s: requests.%s is more than limits.%s" (index $ 0) $name $name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
