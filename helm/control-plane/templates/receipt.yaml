{{- /*
The receipt records the installed version. It is written last, and the next release checks it while rendering, before
anything has changed.
*/}}
{{- $members := eq .Values.cassandra.mode "bundled" | ternary (int .Values.cassandra.replicaCount) 0 }}
{{- $supported := index .Chart.Annotations "fnplane/upgrades-from" }}
{{- /* An install that timed out leaves a Cassandra ring but no receipt. */}}
{{- $had := lookup "apps/v1" "StatefulSet" "cassandra-system" "cassandra" | dig "spec" "replicas" 0 | int }}
{{- with (lookup "v1" "ConfigMap" "nvcf" "nvcf-upgrade-receipt").data }}
  {{- $installed := .stackVersion | default "" }}
  {{- if not (and (eq (.chart | default "") $.Chart.Name) (regexMatch `^\d+\.\d+\.\d+` $installed)) }}
    {{- fail "nvcf-upgrade-receipt was not written by fnplane, which cannot take over another installation. Nothing was changed." }}
  {{- end }}
  {{- if not (semverCompare $supported $installed) }}
    {{- fail (printf "nvcf-upgrade-receipt: version %s is installed, and %s can replace only %s. Upgrade one minor version at a time, and go back with `helm rollback`. Nothing was changed." $installed $.Chart.Version $supported) }}
  {{- end }}
  {{- $had = int .cassandraMembers }}
{{- else }}
  {{- with lookup "v1" "Service" "nvcf" "api" }}
    {{- if ne (dig "metadata" "labels" "app.kubernetes.io/part-of" "" .) "fnplane" }}
      {{- fail "The Service nvcf/api belongs to an installation that has no nvcf-upgrade-receipt, and fnplane cannot take that over. Nothing was changed." }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $had $members (or (lt $members $had) (ne (min 3 $members) (min 3 $had))) }}
  {{- fail (printf "cassandra.replicaCount: the ring has %d, and going to %d would lose rows. See \"Resizing Cassandra\" in docs/how-to/upgrade.md. Nothing was changed." $had $members) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "plane.metadata" (list . "nvcf-upgrade-receipt" "nvcf") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation
data:
  chart: {{ .Chart.Name }}
  stackVersion: {{ quote .Chart.Version }}
  image: {{ include "plane.image" . | quote }}
  cassandraMembers: {{ quote $members }}
