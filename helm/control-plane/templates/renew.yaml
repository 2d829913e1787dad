{{- /* Renews the certificates from the control plane's own authority, so that none expires between upgrades. */}}
{{- $plan := include "plane.plan" . | fromJson }}
{{- /* The Secrets that the renewal may write, by namespace. */}}
{{- $written := dict }}
{{- range $server, $_ := $plan.tls.servers }}{{ $_ := set $written (get $plan.holders $server) (list (print "fnplane-" $server)) }}{{ end }}
{{- if eq $plan.tls.mode "selfSigned" }}
  {{- range $namespace, $_ := $plan.tls.namespaces }}
    {{- $_ := set $written $namespace (append (get $written $namespace | default list) $plan.tls.secret) }}
  {{- end }}
{{- end }}
{{- if $written }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "plane.metadata" (list . "fnplane-renew" "nvcf") | nindent 2 }}
{{- range $namespace := append (keys $written) "nvcf" | uniq | sortAlpha }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "plane.metadata" (list $ "fnplane-renew" $namespace) | nindent 2 }}
rules:
  {{- with get $written $namespace }}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch], resourceNames: {{ toJson . }}}
  {{- end }}
  {{- if eq $namespace "nvcf" }}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: [fnplane-authority]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "plane.metadata" (list $ "fnplane-renew" $namespace) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fnplane-renew}
subjects:
  - {kind: ServiceAccount, name: fnplane-renew, namespace: nvcf}
{{- end }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "plane.metadata" (list . "fnplane-renew" "nvcf") | nindent 2 }}
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: {{ .Values.migrations.deadlineSeconds }}
      template:
        metadata:
          labels: {{- include "plane.podLabels" (list . "renew" "setup") | nindent 12 }}
        spec:
          {{- include "plane.pod" (list . "renew" dict 10001) | nindent 10 }}
          serviceAccountName: fnplane-renew
          restartPolicy: Never
          containers:
            - {{ include "plane.program" (list . "renew") | indent 14 | trim }}
              env: {{- include "plane.env" (dict "FNPLANE_PLAN" $plan) | trim | nindent 16 }}
{{- end }}
