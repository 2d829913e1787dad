{{- /*
The first step of an install, upgrade or rollback. What it makes is not Helm's, and so outlives the release.
Its rights reach across namespaces, which do not exist yet, but only to objects of these names, and end with it.
*/}}
{{- $values := .Values }}
{{- $services := include "plane.services" . | fromJson }}
{{- $holders := dict }}
{{- range $name, $service := $services }}{{ $_ := set $holders $name $service.namespace }}{{ end }}
{{- $trusting := values $holders | uniq | sortAlpha }}
{{- $_ := set $holders "nats" "nvcf" }}
{{- range $server, $namespace := dict "cassandra" "cassandra-system" "nats" "nats-system" "openbao" "vault-system" }}
  {{- if eq (get $values $server).mode "bundled" }}{{ $_ := set $holders $server $namespace }}{{ end }}
{{- end }}

{{- $dialsGateway := and $values.addons.nvcfUi.enabled (eq (include "plane.gatewayScheme" .) "https") }}
{{- $mounting := dict "nvcf" ($dialsGateway | ternary (include "plane.host" (list . "gateway.nvcf")) "") }}
{{- $routes := list }}
{{- if eq $values.nats.mode "bundled" }}
  {{- $_ := set $mounting "nats-system" (include "plane.host" (list . "nats.nats-system")) }}
  {{- range include "plane.members" (list . "nats" "nats-system") | fromJsonArray }}{{ $routes = append $routes (print . ":6222") }}{{ end }}
{{- end }}
{{- $ownAuthority := or (eq $values.tls.mode "selfSigned") (and (eq $values.openbao.mode "bundled") (not (empty (include "plane.hasIssuer" .)))) }}
{{- $plan := dict
    "namespace" .Release.Namespace
    "holders" $holders
    "trusting" $trusting
    "pullSecrets" $values.global.imagePullSecrets
    "cassandraHosts" (join "," $values.cassandra.existing.hosts | default (include "plane.host" (list . "cassandra.cassandra-system")))
    "cassandraSecret" $values.cassandra.existing.secretName
    "openbaoSecret" $values.openbao.existing.secretName
    "natsRoutes" $routes
    "tls" (dict
      "mode" $values.tls.mode
      "secret" (include "plane.tlsSecret" .)
      "namespaces" $mounting
      "names" (concat (include "plane.dnsNames" . | fromJsonArray) $values.tls.ipAddresses)
      "ownAuthority" $ownAuthority
      "trustBundle" $values.tls.trustBundle) }}

{{- $written := concat $values.global.imagePullSecrets (list "fnplane-authority" "fnplane-tls") }}
{{- range $holder, $_ := $holders }}{{ $written = append $written (print "fnplane-" $holder) }}{{ end }}
{{- $read := list $values.tls.existingSecret $values.cassandra.existing.secretName $values.openbao.existing.secretName | compact }}
{{- $events := "pre-install,pre-upgrade,pre-rollback" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" .Release.Namespace) | nindent 2 }}
  {{- include "plane.hook" (list $events -3) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" "") | nindent 2 }}
  {{- include "plane.hook" (list $events -3) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, create, patch], resourceNames: {{ values $holders | uniq | sortAlpha | toJson }}}
  - {apiGroups: [""], resources: [configmaps], verbs: [create, patch], resourceNames: [fnplane-trust]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch], resourceNames: {{ toJson $written }}}
  {{- with $read }}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: {{ toJson . }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" "") | nindent 2 }}
  {{- include "plane.hook" (list $events -2) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fnplane-prepare}
subjects:
  - {kind: ServiceAccount, name: fnplane-prepare, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "plane.metadata" (list . "fnplane-prepare" .Release.Namespace) | nindent 2 }}
  {{- include "plane.hook" (list $events -1) | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ $values.migrations.deadlineSeconds }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "prepare" "setup") | nindent 8 }}
    spec:
      {{- include "plane.pod" (list . "prepare" dict 10001) | nindent 6 }}
      serviceAccountName: fnplane-prepare
      restartPolicy: Never
      containers:
        - {{ include "plane.program" (list . "prepare") | indent 10 | trim }}
          env: {{- include "plane.env" (dict "FNPLANE_PLAN" $plan) | trim | nindent 12 }}
