# Before anything changes, this hook checks that the new image runs, and accepts these values and this CA bundle.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hookMetadata" (list "nvca-check" "pre-install,pre-upgrade" 0) | nindent 2 }}
data:
  spec.json: {{ include "spec" . | toJson }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "hookMetadata" (list "nvca-check" "pre-install,pre-upgrade" 1) | nindent 2 }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 3600
  template:
    {{- $volumes := list (dict "name" "spec" "configMap" (dict "name" "nvca-check")) }}
    {{- $pod := dict "serviceAccountName" "default" "automountServiceAccountToken" false "volumes" $volumes }}
    {{- $container := dict "volumeMounts" (list (dict "name" "spec" "mountPath" "/backend")) }}
    spec: {{- include "hookPod" (list . (list "check" "/backend/spec.json") $pod $container) | nindent 6 }}
