{{/* Fragments of Kubernetes objects. Most take a list, whose first item is the root context. */}}

{{/* (list $ NAME): the labels that select a component's pods. */}}
{{- define "plane.selector" -}}
app.kubernetes.io/part-of: fnplane
app.kubernetes.io/name: {{ index . 1 }}
{{- end }}

{{/*
(list $ NAME COMPONENT): a pod's labels. They omit the version, which would restart the servers at every upgrade.
*/}}
{{- define "plane.podLabels" -}}
{{ include "plane.selector" . }}
app.kubernetes.io/component: {{ index . 2 }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
{{- end }}

{{/* (list $ NAME NAMESPACE): an object's metadata. NAMESPACE is "" for a cluster-scoped object. */}}
{{- define "plane.metadata" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
{{- with index . 2 }}
namespace: {{ quote . }}
{{- end }}
labels:
  app.kubernetes.io/part-of: fnplane
  app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ $root.Chart.Name }}-{{ $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* (list EVENTS WEIGHT): the annotations of a Helm hook. */}}
{{- define "plane.hook" -}}
annotations:
  helm.sh/hook: {{ index . 0 }}
  helm.sh/hook-weight: {{ index . 1 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{/* (list $ NAME VALUES USER): the fields common to all pod specs. They meet the restricted Pod Security Standard. */}}
{{- define "plane.pod" -}}
{{- $root := index . 0 }}{{ $values := index . 2 }}{{ $user := index . 3 -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ $user }}
  runAsGroup: {{ $user }}
  fsGroup: {{ $user }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.global.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $values $field | default (get $root.Values.global $field) }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- if gt (int $values.replicaCount) 1 }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "plane.selector" . | nindent 8 }}
{{- end }}
{{- end }}

{{/* (list $ IMAGE RESOURCES): the fields common to all containers. */}}
{{- define "plane.container" -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ (index . 0).Values.global.image.pullPolicy }}
resources: {{ index . 2 | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* (list $ NAME): a container that runs a module of fnplane_launcher.jobs, by default the one with its name. */}}
{{- define "plane.program" -}}
{{- $modules := dict "keeper" "openbao_bootstrap" "roles" "cassandra_roles" "rollback" "rollback_check" -}}
{{- $resources := dict "requests" (dict "cpu" "10m" "memory" "64Mi") "limits" (dict "memory" "256Mi") -}}
name: {{ index . 1 }}
command: [python3, -u, -m, fnplane_launcher.jobs.{{ get $modules (index . 1) | default (index . 1) }}]
{{ include "plane.container" (list (index . 0) (include "plane.image" (index . 0)) $resources) }}
{{- end }}

{{/* Converts a map of environment variables to a container's `env` list. */}}
{{- define "plane.env" -}}
{{- range $name, $value := . }}
{{- /* Kubernetes would expand $(NAME), and turn $$ into $. */}}
- {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}}
{{- end }}
{{- end }}

{{/* (list $ NAME NAMESPACE SELECTED PORT_NAME SETTINGS): a Service for the pods of the component SELECTED. */}}
{{- define "plane.service" -}}
{{- $settings := index . 5 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "plane.metadata" . | nindent 2 }}
  {{- with $settings.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if $settings.headless }}
  clusterIP: None
  publishNotReadyAddresses: {{ eq $settings.headless "all" }}
  {{- else }}
  type: {{ $settings.type | default "ClusterIP" }}
  {{- end }}
  selector: {{- include "plane.selector" (list (index . 0) (index . 3)) | nindent 4 }}
  ports:
    - name: {{ index . 4 }}
      port: {{ $settings.port }}
      targetPort: {{ index . 4 }}
      {{- with $settings.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- end }}

{{/* (list $ NAME NAMESPACE VALUES): a PodDisruptionBudget, if VALUES enables one. */}}
{{- define "plane.budget" -}}
{{- $budget := (index . 3).podDisruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "plane.metadata" . | nindent 2 }}
spec:
  {{- omit $budget "enabled" | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "plane.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{/* (list $ VALUES): the volume claim template of a StatefulSet. */}}
{{- define "plane.claim" -}}
- metadata: {name: data}
  spec:
    accessModes: [ReadWriteOnce]
    {{- with (index . 1).storageClass | default (index . 0).Values.global.storageClass }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests: {storage: {{ (index . 1).storageSize | quote }}}
{{- end }}
