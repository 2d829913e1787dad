{{/* The volumes of the services' pods and of the backup pod. Each is mounted at /<its name>. */}}

{{/* The name of the claim that holds the blobs, or nothing if blobs.url is set. */}}
{{- define "plane.blobClaim" -}}
{{ if not .Values.blobs.url }}{{ .Values.blobs.existingClaim | default "blobs" }}{{ end }}
{{- end }}

{{/* The access mode of that claim. The default claim is ReadWriteOnce, which every storage class supports. */}}
{{- define "plane.blobAccessMode" -}}
{{ or .Values.blobs.size .Values.blobs.existingClaim | empty | ternary "ReadWriteOnce" .Values.blobs.accessMode }}
{{- end }}

{{/*
(list $ SERVICE): not empty if the service's pods must run on the same node as all others that mount the blobs.
*/}}
{{- define "plane.staysWithBlobs" -}}
{{- $root := index . 0 }}
{{- if and (has "blobs" (index . 1).uses) (include "plane.blobClaim" $root) (eq (include "plane.blobAccessMode" $root) "ReadWriteOnce") }}true{{ end }}
{{- end }}

{{/* (list $ SERVICE): the service's values as JSON, with a pod affinity added if it must stay on the blobs' node. */}}
{{- define "plane.withBlobAffinity" -}}
{{- $values := deepCopy (index . 1).values }}
{{- if include "plane.staysWithBlobs" . }}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (dict "fnplane/mounts" "blobs")) }}
  {{- $terms := append (dig "affinity" "podAffinity" $required list $values) $term }}
  {{- $_ := mergeOverwrite $values (dict "affinity" (dict "podAffinity" (dict $required $terms))) }}
{{- end }}
{{- toJson $values }}
{{- end }}

{{/* (list $ SERVICE SETTINGS): the pod's volume sources by name, as JSON. */}}
{{- define "plane.volumes" -}}
{{- $root := index . 0 }}{{ $service := index . 1 }}{{ $settings := index . 2 }}
{{- $volumes := dict
    "tmp" (dict "emptyDir" dict)
    "secrets" (dict "secret" (dict "secretName" (print "fnplane-" $service.name)))
    "trust" (dict "configMap" (dict "name" "fnplane-trust")) }}
{{- if $settings.FNPLANE_TLS_CERT }}
  {{- $_ := set $volumes "tls" (dict "secret" (dict "secretName" (include "plane.tlsSecret" $root))) }}
{{- end }}
{{- if $settings.FNPLANE_VAULT_KUBERNETES_ROLE }}
  {{- $token := dict "serviceAccountToken" (dict "path" "token" "audience" "openbao" "expirationSeconds" 3600) }}
  {{- $_ := set $volumes "identity" (dict "projected" (dict "sources" (list $token))) }}
{{- end }}
{{- if and (has "blobs" $service.uses) (include "plane.blobClaim" $root) }}
  {{- $_ := set $volumes "blobs" (dict "persistentVolumeClaim" (dict "claimName" (include "plane.blobClaim" $root))) }}
{{- end }}
{{- if and (eq $service.name "invocation") $root.Values.addons.vanityGateway.enabled }}
  {{- $_ := set $volumes "vanity" (dict "configMap" (dict "name" "vanity-gateway")) }}
{{- end }}
{{- toJson $volumes }}
{{- end }}

{{/* (list VOLUMES VALUES): the `volumeMounts` of a pod's last container, and the pod's `volumes`. */}}
{{- define "plane.mounts" -}}
{{- $volumes := index . 0 }}{{ $values := index . 1 }}
    volumeMounts:
      {{- range $volume, $_ := $volumes }}
      - {name: {{ $volume }}, mountPath: /{{ $volume }}}
      {{- end }}
      {{- range $values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  {{- range $volume, $source := $volumes }}
  - {{ set $source "name" $volume | toJson }}
  {{- end }}
  {{- range $values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
