{{- /* Rejects combinations of values that values.schema.json cannot check. This file renders no objects. */}}

{{- /* Converts a Kubernetes quantity, such as 2Gi, to a plain number. */}}
{{- define "plane.amount" -}}
{{- $units := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit) }}
{{- end }}

{{- $values := .Values }}
{{- $workloads := dict }}
{{- range include "plane.services" . | fromJson }}{{ $_ := set $workloads .section .values }}{{ end }}

{{- $defaults := dict "tls" true "keyspacePrefix" "fnplane_" "mount" "secret" "prefix" "fnplane" "pkiPath" "pki/sign/fnplane" }}
{{- range $server, $needs := dict "cassandra" (list "hosts" "secretName" "replication") "nats" (list "url") "openbao" (list "url") }}
  {{- $section := get $values $server }}
  {{- if eq $section.mode "bundled" }}
    {{- $_ := set $workloads $server $section }}
    {{- range $key, $value := $section.existing }}
      {{- if hasKey $defaults $key | ternary (not (deepEqual $value (get $defaults $key))) $value }}
        {{- fail (printf "%s.existing.%s needs %s.mode: existing." $server $key $server) }}
      {{- end }}
    {{- end }}
  {{- else }}
    {{- range $key := $needs }}
      {{- if not (get $section.existing $key) }}{{ fail (printf "%s.mode is existing, so %s.existing.%s is needed." $server $server $key) }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $section, $workload := $workloads }}
  {{- range $resource, $limit := $workload.resources.limits }}
    {{- $request := dig "requests" $resource 0 $workload.resources }}
    {{- if gt (include "plane.amount" $request | float64) (include "plane.amount" $limit | float64) }}
      {{- fail (printf "%s.resources.requests.%s (%v) is more than its limit (%v)." $section $resource $request $limit) }}
    {{- end }}
  {{- end }}
  {{- $budget := $workload.podDisruptionBudget }}
  {{- if and $budget.enabled (eq (hasKey $budget "minAvailable") (hasKey $budget "maxUnavailable")) }}
    {{- fail (printf "%s.podDisruptionBudget needs exactly one of minAvailable and maxUnavailable." $section) }}
  {{- end }}
  {{- if and $budget.enabled (gt (int $budget.minAvailable) (int $workload.replicaCount)) }}
    {{- fail (printf "%s.podDisruptionBudget.minAvailable is more than its replicaCount." $section) }}
  {{- end }}
  {{- with $workload.strategy }}
    {{- if and (has (toString .maxSurge) (list "0" "0%")) (has (toString .maxUnavailable) (list "0" "0%")) }}
      {{- fail (printf "%s.strategy: maxSurge and maxUnavailable cannot both be 0." $section) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- with and (eq $values.cassandra.mode "bundled") (dig "limits" "memory" "" $values.cassandra.resources) }}
  {{- if ge (print $values.cassandra.heap "i" | include "plane.amount" | float64) (include "plane.amount" . | float64) }}
    {{- fail "cassandra.heap must be less than cassandra.resources.limits.memory. About half is right." }}
  {{- end }}
{{- end }}

{{- /*
Rejects changes that a running server cannot make. Kubernetes would refuse a changed volume only halfway through the
upgrade.
*/}}
{{- range $server, $namespace := dict "cassandra" "cassandra-system" "openbao" "vault-system" }}
  {{- $section := get $values $server }}
  {{- with and (eq $section.mode "bundled") (lookup "apps/v1" "StatefulSet" $namespace $server).spec }}
    {{- $had := (first .volumeClaimTemplates).spec }}
    {{- $class := $section.storageClass | default $values.global.storageClass }}
    {{- $size := $had.resources.requests.storage }}
    {{- if or (ne $class (get $had "storageClassName")) (ne (include "plane.amount" $size) (include "plane.amount" $section.storageSize)) }}
      {{- fail (printf "%s.storageSize and its storageClass must stay %s and %q. See \"Resizing a volume\" in docs/how-to/upgrade.md. Nothing was changed." $server $size (get $had "storageClassName")) }}
    {{- end }}
    {{- if and (eq $server "openbao") (lt (int $section.replicaCount) (int .replicas)) }}
      {{- fail (printf "openbao.replicaCount: it has %d members, and would wait for the votes of those that left. See \"Shrinking OpenBao\" in docs/how-to/upgrade.md. Nothing was changed." (int .replicas)) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $section := list "gateway" "grpcproxy" "nats" }}
  {{- $service := (get $values $section).service }}
  {{- if and $service.nodePort (eq $service.type "ClusterIP") }}
    {{- fail (printf "%s.service.nodePort needs the type NodePort or LoadBalancer." $section) }}
  {{- end }}
{{- end }}

{{- $tls := $values.tls }}
{{- if ne (eq $tls.mode "existingSecret") (ne $tls.existingSecret "") }}
  {{- fail "tls.existingSecret and tls.mode: existingSecret go together." }}
{{- end }}
{{- if and $tls.certManager.issuerName (ne $tls.mode "certManager") }}
  {{- fail "tls.certManager.issuerName needs tls.mode: certManager." }}
{{- end }}
{{- if and (ne $tls.certManager.issuerKind "ClusterIssuer") (not $tls.certManager.issuerName) }}
  {{- fail "tls.certManager.issuerKind needs tls.certManager.issuerName." }}
{{- end }}
{{- if and (or $tls.dnsNames $tls.ipAddresses) (has $tls.mode (list "existingSecret" "plaintext")) }}
  {{- fail (printf "tls.dnsNames and tls.ipAddresses are for a certificate that the chart asks for, and tls.mode is %s." $tls.mode) }}
{{- end }}
{{- if and (eq $tls.mode "certManager") (or $tls.certManager.issuerName $values.openbao.existing.url) (not $tls.trustBundle) }}
  {{- fail "tls.trustBundle must hold the authority of your issuer, or the services could not verify NATS." }}
{{- end }}
{{- if contains "PRIVATE KEY" $tls.trustBundle }}
  {{- fail "tls.trustBundle holds a private key. Give only certificates." }}
{{- end }}
{{- if and $tls.trustBundle (not (contains "-----BEGIN CERTIFICATE-----" $tls.trustBundle)) }}
  {{- fail "tls.trustBundle must be certificates in PEM. Give a file with --set-file." }}
{{- end }}

{{- if ne $tls.mode "plaintext" }}
  {{- range $value, $isPlain := dict
      "global.workerEndpoints.nats" (contains "nats://" $values.global.workerEndpoints.nats)
      "nats.existing.url" (contains "nats://" $values.nats.existing.url)
      "openbao.existing.url" (hasPrefix "http://" $values.openbao.existing.url)
      "api.jwt" (contains "http://" (toJson $values.api.jwt))
      "nvctApi.jwt" (contains "http://" (toJson $values.nvctApi.jwt))
      "global.trustedIssuers" (contains "http://" (toJson $values.global.trustedIssuers))
      "gateway.service.type, since behind a Gateway ours has no TLS,"
        (and $values.ingress.gatewayApi.enabled (ne $values.gateway.service.type "ClusterIP")) }}
    {{- if $isPlain }}{{ fail (printf "%s means plain text across the network. That needs tls.mode: plaintext." $value) }}{{ end }}
  {{- end }}
{{- else if and (eq $values.nats.mode "bundled") (contains "tls://" $values.global.workerEndpoints.nats) }}
  {{- fail "global.workerEndpoints.nats must begin with nats://, as tls.mode is plaintext." }}
{{- end }}

{{- range $section := list "api" "nvctApi" }}
  {{- $jwt := (get $values $section).jwt }}
  {{- if and $jwt.jwkSetUri (not $jwt.issuerUri) }}{{ fail (printf "%s.jwt.jwkSetUri needs %s.jwt.issuerUri." $section $section) }}{{ end }}
{{- end }}
{{- if and $values.apikeys.openAdmin (ne $values.global.domain "localhost") }}
  {{- fail "apikeys.openAdmin makes every caller an admin, and is only for global.domain: localhost." }}
{{- end }}
{{- if gt (list $values.blobs.size $values.blobs.existingClaim $values.blobs.url | compact | len) 1 }}
  {{- fail "blobs takes only one of size, existingClaim and url." }}
{{- end }}
{{- if and $values.blobs.storageClass (or $values.blobs.existingClaim $values.blobs.url) }}
  {{- fail "blobs.storageClass is for the claim that the chart makes, and not for existingClaim or url." }}
{{- end }}
{{- if not (or $values.blobs.size $values.blobs.existingClaim $values.blobs.url) }}
  {{- $selectors := list }}{{ $obstacles := list }}
  {{- range $section := list "api" "nvctApi" "invocation" }}
    {{- $workload := get $workloads $section }}
    {{- $selectors = append $selectors ($workload.nodeSelector | default $values.global.nodeSelector | toJson) }}
    {{- if $workload.podDisruptionBudget.enabled }}{{ $obstacles = append $obstacles (print $section ".podDisruptionBudget") }}{{ end }}
    {{- if dig "affinity" "podAntiAffinity" "requiredDuringSchedulingIgnoredDuringExecution" list $workload }}
      {{- $obstacles = append $obstacles (print $section ".affinity") }}
    {{- end }}
  {{- end }}
  {{- if gt (uniq $selectors | len) 1 }}{{ $obstacles = append $obstacles "their differing nodeSelectors" }}{{ end }}
  {{- with $obstacles }}
    {{- fail (printf "The default claim for blobs keeps api, nvctApi and invocation on one node, which conflicts with %s. Set blobs.size, blobs.existingClaim or blobs.url." (first .)) }}
  {{- end }}
{{- end }}
{{- if and $values.cassandra.acceptPlaintext (not (include "plane.cassandraAcceptsPlaintext" .)) }}
  {{- fail "cassandra.acceptPlaintext is for a bundled Cassandra that uses TLS." }}
{{- end }}
{{- if and $values.addons.nvcfUi.enabled (not $values.gateway.enabled) }}
  {{- fail "addons.nvcfUi.enabled needs gateway.enabled, through which the console calls the control plane." }}
{{- end }}
{{- if ne $values.addons.vanityGateway.enabled (not (empty $values.addons.vanityGateway.config)) }}
  {{- fail "addons.vanityGateway.enabled and addons.vanityGateway.config go together." }}
{{- end }}
{{- with $values.ingress.gatewayApi }}
  {{- if and .enabled .routes.nats.enabled (ne $values.nats.mode "bundled") }}
    {{- fail "ingress.gatewayApi.routes.nats leads to the bundled NATS, and nats.mode is existing." }}
  {{- end }}
{{- end }}
