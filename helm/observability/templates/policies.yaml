{{- /*
Restricts access, as VictoriaMetrics and vmalert have no authentication, and their series name accounts and functions.
*/}}
{{- range $name := list "vmsingle" "vmalert" }}
{{- if include (eq $name "vmsingle" | ternary "isBundled" "evaluatesAlerts") $ }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/name: {{ $name }}}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector: {}
        {{- if eq $name "vmsingle" }}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: nvcf}}
          podSelector: {matchLabels: {app.kubernetes.io/part-of: fnplane, app.kubernetes.io/name: autoscaler}}
        {{- end }}
        {{- range $.Values.readers }}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}}
        {{- end }}
{{- end }}
{{- end }}
