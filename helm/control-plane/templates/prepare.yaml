{{- /*
The first hook of an install, upgrade or rollback. The objects that it creates are not Helm's, and outlive the release.
Its role is cluster-wide, as the namespaces do not exist yet, but covers only the named objects and ends with the hook.
*/}}
{{- $values := .Values }}
{{- $plan := include "plane.plan" . | fromJson }}
{{- $holders := $plan.holders }}
{{- $written := concat $values.global.imagePullSecrets (list "fnplane-authority" "fnplane-tls" "fnplane-issuer-trust") }}
{{- range $holder, $_ := $holders }}{{ $written = append $written (print "fnplane-" $holder) }}{{ end }}
{{- $read := list $values.tls.existingSecret $values.cassandra.existing.secretName $values.openbao.existing.secretName | compact }}
{{- $events := "pre-install,pre-upgrade,pre-rollback" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" .Release.Namespace) | nindent 2 }}
  {{- include "plane.hook" (list $events -4) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" "") | nindent 2 }}
  {{- include "plane.hook" (list $events -4) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, create, patch], resourceNames: {{ values $holders | uniq | sortAlpha | toJson }}}
  - {apiGroups: [""], resources: [configmaps], verbs: [create, patch], resourceNames: [fnplane-trust]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch], resourceNames: {{ toJson $written }}}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get], resourceNames: [cassandra, openbao]}
  {{- with $plan.tls.issuerNamespace }}
  - {apiGroups: [""], resources: [namespaces], verbs: [get], resourceNames: [{{ quote . }}]}
  {{- end }}
  {{- with $read }}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: {{ toJson . }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" "") | nindent 2 }}
  {{- include "plane.hook" (list $events -3) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fnplane-prepare}
subjects:
  - {kind: ServiceAccount, name: fnplane-prepare, namespace: {{ quote .Release.Namespace }}}
{{- /*
A rollback renders no templates, so it skips the upgrade checks. Helm does run this hook, from the older revision.
*/}}
{{- $servers := list }}
{{- range $name, $namespace := dict "cassandra" "cassandra-system" "openbao" "vault-system" }}
  {{- $section := get $values $name }}
  {{- if eq $section.mode "bundled" }}
    {{- $servers = append $servers (dict "name" $name "namespace" $namespace "members" $section.replicaCount) }}
  {{- end }}
{{- end }}
{{- range $program, $job := dict
    "rollback" (dict "events" "pre-rollback" "weight" -2 "env" (dict "FNPLANE_SERVERS" $servers))
    "prepare" (dict "events" $events "weight" -1 "env" (dict "FNPLANE_PLAN" $plan)) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "plane.metadata" (list $ (print "fnplane-" $program) $.Release.Namespace) | nindent 2 }}
  {{- include "plane.hook" (list $job.events $job.weight) | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ $values.migrations.deadlineSeconds }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list $ $program "setup") | nindent 8 }}
    spec:
      {{- include "plane.pod" (list $ $program dict 10001) | nindent 6 }}
      serviceAccountName: fnplane-prepare
      restartPolicy: Never
      containers:
        - {{ include "plane.program" (list $ $program) | indent 10 | trim }}
          env: {{- include "plane.env" $job.env | trim | nindent 12 }}
{{- end }}
