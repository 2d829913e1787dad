{{- with .Values.blobs }}
{{- if .size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "plane.metadata" (list $ "blobs" "nvcf") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass | default $.Values.global.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
