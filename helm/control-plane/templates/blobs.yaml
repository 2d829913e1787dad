{{- $values := .Values.blobs }}
{{- if not (or $values.url $values.existingClaim) }}
{{- $mode := include "plane.blobAccessMode" . }}
{{- $class := $values.storageClass | default .Values.global.storageClass }}
{{- $size := $values.size | default "20Gi" }}
{{- with (lookup "v1" "PersistentVolumeClaim" "nvcf" "blobs").spec }}
  {{- /* Fail early, because Kubernetes would refuse these changes only halfway through the upgrade. */}}
  {{- if or (not (has $mode .accessModes)) (and $class (ne $class (get . "storageClassName"))) }}
    {{- fail (printf "blobs.accessMode and its storageClass must stay %s and %q. See \"Blobs\" in docs/reference/control-plane-chart.md. Nothing was changed." (first .accessModes) (get . "storageClassName")) }}
  {{- end }}
  {{- $size = $values.size | default .resources.requests.storage }}
{{- end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "plane.metadata" (list . "blobs" "nvcf") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $mode }}]
  {{- with $class }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $size }}}
{{- end }}
