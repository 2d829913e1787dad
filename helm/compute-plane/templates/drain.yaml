# Deletes the NVCFBackend while the operator is still running, which drains the cluster's instances.
# The Job has its own service account, so that a release whose install failed can also be uninstalled.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "hookMetadata" (list "nvca-drain" "pre-delete" 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "hookMetadata" (list "nvca-drain" "pre-delete" 0) | nindent 2 }}
rules: [{apiGroups: [nvcf.nvidia.io], resources: [nvcfbackends], verbs: [list, delete]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "hookMetadata" (list "nvca-drain" "pre-delete" 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nvca-drain}
subjects: [{kind: ServiceAccount, name: nvca-drain, namespace: nvca-operator}]
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "hookMetadata" (list "nvca-drain" "pre-delete" 2) | nindent 2 }}
spec:
  activeDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 3600
  template:
    spec: {{- include "hookPod" (list . (list "drain") (dict "serviceAccountName" "nvca-drain") dict) | nindent 6 }}
