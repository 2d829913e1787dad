{{- if eq .Values.cassandra.mode "bundled" }}
{{- $values := .Values.cassandra }}
{{- $copies := include "plane.copies" . | int }}
{{- /* A seed node does not stream existing data when it joins, so members that are added later must not be seeds. */}}
{{- $seeds := slice (include "plane.members" (list . "cassandra" "cassandra-system") | fromJsonArray) 0 $copies }}
{{- $config := dict
    "cluster_name" "fnplane"
    "partitioner" "org.apache.cassandra.dht.Murmur3Partitioner"
    "endpoint_snitch" "SimpleSnitch"
    "num_tokens" 16
    "listen_interface" "eth0"
    "rpc_interface" "eth0"
    "seed_provider" (list (dict
      "class_name" "org.apache.cassandra.locator.SimpleSeedProvider"
      "parameters" (list (dict "seeds" (join "," $seeds)))))
    "start_native_transport" true
    "authenticator" "PasswordAuthenticator"
    "authorizer" "CassandraAuthorizer"
    "default_keyspace_rf" $copies
    "commitlog_sync" "batch" }}
{{- $tls := include "plane.serversUseTls" . }}
{{- if $tls }}
  {{- /* Cassandra reloads changed certificate files every ten minutes. */}}
  {{- $files := dict "keystore" "/tls/member.pem" "truststore" "/tls/members-ca.crt"
      "ssl_context_factory" (dict "class_name" "org.apache.cassandra.security.PEMBasedSslContextFactory")
      "optional" (include "plane.cassandraAcceptsPlaintext" . | eq "true") }}
  {{- $_ := set $config "client_encryption_options" (merge (dict "enabled" true) $files) }}
  {{- $members := dict "internode_encryption" "all" "require_client_auth" true "outbound_keystore" "/tls/member.pem" }}
  {{- $_ := set $config "server_encryption_options" (merge $members $files) }}
{{- end }}
{{- range $name, $value := $values.config }}{{ $_ := set $config $name $value }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "plane.metadata" (list . "cassandra" "cassandra-system") | nindent 2 }}
data:
  cassandra.yaml: | {{- toYaml $config | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "plane.metadata" (list . "cassandra" "cassandra-system") | nindent 2 }}
spec:
  replicas: {{ $values.replicaCount }}
  serviceName: cassandra-members
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "plane.selector" (list . "cassandra") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "cassandra" "server") | nindent 8 }}
      annotations:
        checksum/config: {{ toYaml $config | sha256sum | quote }}
        {{- if $tls }}
        fnplane/tls: "true"
        {{- end }}
    spec:
      {{- include "plane.pod" (list . "cassandra" $values 999) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120
      containers:
        - name: cassandra
          {{- include "plane.container" (list . $values.image $values.resources) | nindent 10 }}
          # Bypass the image's entry point, which writes to the read-only root file system.
          command:
            - cassandra
            - -f
            - -Dcassandra.config=file:///config/cassandra.yaml
            - -Dcassandra.storagedir=/var/lib/cassandra
            {{- if eq $copies 1 }}
            - -Dcassandra.skip_wait_for_gossip_to_settle=0
            - -Dcassandra.superuser_setup_delay_ms=0
            {{- end }}
          env:
            - {name: MAX_HEAP_SIZE, value: {{ quote $values.heap }}}
            - {name: HEAP_NEWSIZE, value: 256M}
          ports:
            - {name: cql, containerPort: 9042}
            - {name: gossip, containerPort: 7000}
          # There is no liveness probe, because replaying the commit log or streaming data can take hours.
          readinessProbe: {tcpSocket: {port: cql}, periodSeconds: 3, timeoutSeconds: 5}
          volumeMounts:
            - {name: data, mountPath: /var/lib/cassandra}
            - {name: config, mountPath: /config}
            - {name: logs, mountPath: /var/log/cassandra}
            - {name: tmp, mountPath: /tmp}
            {{- if $tls }}
            - {name: tls, mountPath: /tls}
            {{- end }}
        {{- if gt $copies 1 }}
        - name: repair
          {{- $resources := dict "requests" (dict "cpu" "10m" "memory" "64Mi") "limits" (dict "memory" "512Mi") }}
          {{- include "plane.container" (list . $values.image $resources) | nindent 10 }}
          command: [bash, -c, {{ .Files.Get "repair.sh" | replace "$" "$$" | toJson }}]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
        {{- end }}
      volumes:
        - {name: config, configMap: {name: cassandra}}
        {{- if $tls }}
        - name: tls
          secret:
            secretName: fnplane-cassandra
            items: [{key: member.pem, path: member.pem}, {key: members-ca.crt, path: members-ca.crt}]
        {{- end }}
        - {name: logs, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates: {{- include "plane.claim" (list . $values) | nindent 4 }}
{{ include "plane.service" (list . "cassandra" "cassandra-system" "cassandra" "cql" (dict "port" 9042 "headless" "ready")) }}
{{ include "plane.service" (list . "cassandra-members" "cassandra-system" "cassandra" "gossip" (dict "port" 7000 "headless" "all")) }}
{{ include "plane.budget" (list . "cassandra" "cassandra-system" $values) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* The name includes a hash, because a Job is immutable and the revision is always 1 under `helm template`. */}}
  {{- $name := printf "roles-%d-%s" .Release.Revision (list .Chart.Version .Values.global .Values.migrations $tls | toJson | sha256sum | trunc 6) }}
  {{- include "plane.metadata" (list . $name "cassandra-system") | nindent 2 }}
  {{- /*
  This Job is a hook only before an upgrade's migrations, which need the roles. Otherwise it must run while Helm waits
  for the services.
  */}}
  {{- if and .Release.IsUpgrade (include "plane.migrates" .) }}
  {{- include "plane.hook" (list "pre-upgrade" 0) | nindent 2 }}
  {{- end }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "plane.podLabels" (list . "roles" "setup") | nindent 8 }}
    spec:
      {{- include "plane.pod" (list . "roles" dict 10001) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - {{ include "plane.program" (list . "roles") | indent 10 | trim }}
          env:
            - {name: FNPLANE_CASSANDRA_HOST, value: {{ include "plane.host" (list . "cassandra.cassandra-system") }}}
            - {name: FNPLANE_SECRETS_DIR, value: /secrets}
            {{- if $tls }}
            - {name: FNPLANE_CA_FILE, value: /secrets/members-ca.crt}
            {{- end }}
            - {name: FNPLANE_PATIENCE_SECONDS, value: {{ quote .Values.migrations.deadlineSeconds }}}
          volumeMounts:
            - {name: secrets, mountPath: /secrets}
      volumes:
        - {name: secrets, secret: {secretName: fnplane-cassandra}}
{{- end }}
