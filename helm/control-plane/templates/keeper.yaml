{{- /* Initialises the bundled OpenBao, and unseals it after every restart. */}}
{{- if eq .Values.openbao.mode "bundled" }}
{{- $members := list }}
{{- range include "plane.members" (list . "openbao" "vault-system") | fromJsonArray }}
  {{- $members = append $members (include "plane.openbaoAt" (list $ .)) }}
{{- end }}
{{- $logins := dict "backup" (dict "serviceAccount" "backup" "namespace" "nvcf" "audience" "openbao") }}
{{- range $name, $service := include "plane.services" . | fromJson }}
  {{- if has "vault" $service.uses }}
    {{- $_ := set $logins $name (dict "serviceAccount" $name "namespace" $service.namespace "audience" "openbao") }}
  {{- end }}
{{- end }}
{{- $settings := dict "FNPLANE_MEMBERS" $members "FNPLANE_LOGINS" $logins "FNPLANE_SECRETS_DIR" "/secrets" }}
{{- if include "plane.serversUseTls" . }}{{ $_ := set $settings "FNPLANE_CA_FILE" "/secrets/members-ca.crt" }}{{ end }}
{{- if include "plane.hasIssuer" . }}
  {{- $domains := list }}
  {{- range include "plane.dnsNames" . | fromJsonArray }}{{ $domains = append $domains (trimPrefix "*." .) }}{{ end }}
  {{- $login := dict "serviceAccount" "nvcf-openbao-pki" "namespace" .Values.tls.certManager.namespace "audience" "vault://nvcf-openbao-pki" }}
  {{- $_ := set $settings "FNPLANE_ISSUING" (dict "login" $login "domains" (uniq $domains)) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "plane.metadata" (list . "keeper" "vault-system") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "plane.metadata" (list . "keeper" "vault-system") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, create, patch], resourceNames: [openbao-unseal]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "plane.metadata" (list . "keeper" "vault-system") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keeper}
subjects:
  - {kind: ServiceAccount, name: keeper, namespace: vault-system}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "plane.metadata" (list . "keeper" "vault-system") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two pods might both initialise OpenBao.
  selector:
    matchLabels: {{- include "plane.selector" (list . "keeper") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "keeper" "setup") | nindent 8 }}
    spec:
      {{- include "plane.pod" (list . "keeper" (pick .Values.openbao "nodeSelector" "tolerations") 10001) | nindent 6 }}
      serviceAccountName: keeper
      containers:
        - {{ include "plane.program" (list . "keeper") | indent 10 | trim }}
          env: {{- include "plane.env" $settings | trim | nindent 12 }}
          readinessProbe: {exec: {command: [test, -e, /tmp/ready]}, periodSeconds: 5, timeoutSeconds: 10}
          volumeMounts:
            - {name: secrets, mountPath: /secrets}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: secrets, secret: {secretName: fnplane-openbao}}
        - {name: tmp, emptyDir: {}}
{{- end }}
