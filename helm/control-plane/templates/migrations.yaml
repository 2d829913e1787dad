{{- /*
Migrates one keyspace at a time while the old replicas still serve, starting with the services that others depend on.
*/}}
{{- if include "plane.migrates" . }}
{{- $services := include "plane.services" . | fromJson }}
{{- range $step, $name := list "apikeys" "ess" "icms" "api" "tasks" "invocation" }}
{{- $service := get $services $name }}
{{- $settings := merge (include "plane.commonSettings" $ | fromJson) (include "plane.storeSettings" $ | fromJson) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "plane.metadata" (list $ (print "migrate-" $name) $service.namespace) | nindent 2 }}
  {{- include "plane.hook" (list "pre-upgrade" (add1 $step)) | nindent 2 }}
spec:
  backoffLimit: 3
  activeDeadlineSeconds: {{ $.Values.migrations.deadlineSeconds }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list $ (print "migrate-" $name) "setup") | nindent 8 }}
    spec:
      {{- include "plane.pod" (list $ $name (pick $service.values "nodeSelector" "tolerations") 10001) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: migrate
          args: [migrate, {{ $name }}]
          {{- include "plane.container" (list $ (include "plane.image" $) $.Values.defaults.resources) | nindent 10 }}
          env: {{- include "plane.env" $settings | trim | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets}
            - {name: trust, mountPath: /trust}
      volumes:
        - {name: secrets, secret: {secretName: fnplane-{{ $name }}, items: [{key: fnplane_store, path: fnplane_store}]}}
        - {name: trust, configMap: {name: fnplane-trust}}
{{- end }}
{{- end }}
