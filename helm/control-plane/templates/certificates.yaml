{{- if eq .Values.tls.mode "certManager" }}
{{- $values := .Values.tls.certManager }}
{{- $issuer := $values.issuerName | default "nvcf-openbao-pki" }}
{{- range $namespace := eq .Values.nats.mode "bundled" | ternary (list "nvcf" "nats-system") (list "nvcf") }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "plane.metadata" (list $ "fnplane-tls" $namespace) | nindent 2 }}
spec:
  secretName: fnplane-tls
  dnsNames: {{ include "plane.dnsNames" $ }}
  {{- with $.Values.tls.ipAddresses }}
  ipAddresses: {{ toJson . }}
  {{- end }}
  duration: {{ $values.duration }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {group: cert-manager.io, kind: {{ $values.issuerKind }}, name: {{ quote $issuer }}}
{{- end }}
{{- if include "plane.hasIssuer" . }}
{{- $openbao := .Values.openbao.existing }}
---
apiVersion: cert-manager.io/v1
kind: ClusterIssuer
metadata: {{- include "plane.metadata" (list . $issuer "") | nindent 2 }}
spec:
  vault:
    server: {{ include "plane.vaultUrl" . | quote }}
    path: {{ quote $openbao.pkiPath }}
    {{- with $openbao.namespace }}
    namespace: {{ quote . }}
    {{- end }}
    {{- if $openbao.url }}
    caBundle: {{ b64enc .Values.tls.trustBundle }}
    {{- else }}
    caBundleSecretRef: {name: fnplane-issuer-trust, key: ca.crt}
    {{- end }}
    auth:
      kubernetes:
        role: cert-manager
        mountPath: {{ print "/v1/auth/" (not $openbao.secretName | ternary $openbao.loginMount "" | default "kubernetes") | quote }}
        serviceAccountRef: {name: {{ $issuer }}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "plane.metadata" (list . $issuer $values.namespace) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "plane.metadata" (list . $issuer $values.namespace) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create], resourceNames: [{{ $issuer }}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "plane.metadata" (list . $issuer $values.namespace) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $issuer }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $values.serviceAccount }}, namespace: {{ quote $values.namespace }}}
{{- end }}
{{- end }}
