apiVersion: nvcf.nvidia.io/v1
kind: NVCFBackend
metadata:
  name: {{ include "name" . | quote }}
  namespace: nvca-operator
spec: {{- include "spec" . | fromJson | toYaml | nindent 2 }}
