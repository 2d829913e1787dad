{{- /*
An idle pod with the settings and credentials to run `fnplane backup` and `fnplane restore` by `kubectl exec`.
*/}}
{{- $own := deepCopy (.Values.backup | default dict) }}
{{- /* The pod accesses the blobs like `tasks`, so it copies that service's placement, environment and volumes. */}}
{{- $tasks := (include "plane.services" . | fromJson).tasks.values }}
{{- $service := dict "name" "backup" "uses" (list "store" "vault" "blobs") "values" (set $tasks "replicaCount" 1) }}
{{- $values := include "plane.withBlobAffinity" (list . $service) | fromJson }}
{{- $settings := merge (include "plane.backendSettings" (list . $service) | fromJson) (include "plane.commonSettings" . | fromJson) }}
{{- $_ := merge $settings (dict "HOME" "/tmp") (deepCopy $values.env) (deepCopy .Values.global.env) }}
{{- if ne $own.enabled false }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "plane.metadata" (list . "backup" "nvcf") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "plane.metadata" (list . "backup" "nvcf") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "plane.selector" (list . "backup") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "backup" "setup") | nindent 8 }}
        {{- if include "plane.staysWithBlobs" (list . $service) }}
        fnplane/mounts: blobs
        {{- end }}
    spec:
      {{- include "plane.pod" (list . "backup" $values 10001) | nindent 6 }}
      serviceAccountName: backup
      terminationGracePeriodSeconds: 1
      containers:
        - name: backup
          command: [python3, -c, "import signal; signal.pause()"]
          {{- include "plane.container" (list . (include "plane.image" .) ($own.resources | default dict)) | nindent 10 }}
          env: {{- include "plane.env" $settings | trim | nindent 12 }}
          {{- with $values.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
      {{- include "plane.mounts" (list (include "plane.volumes" (list . $service $settings) | fromJson) $values) | indent 6 }}
{{- end }}
