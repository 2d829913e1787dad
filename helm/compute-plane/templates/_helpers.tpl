{{- define "tag" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- kindIs "string" $tag | ternary $tag (int64 $tag) -}}
{{- end -}}

{{- define "name" -}}
{{- .Values.clusterName | default .Values.clusterID -}}
{{- end -}}

{{/* The operator's Deployment, with the values applied. The hook Jobs' pods are derived from it too. */}}
{{- define "operator" -}}
{{- $deployment := .Files.Get "files/operator.yaml" | fromYaml -}}
{{- $pod := $deployment.spec.template.spec -}}
{{- $_ := set $pod "tolerations" (concat $pod.tolerations .Values.tolerations) -}}
{{- range $key := list "imagePullSecrets" "nodeSelector" "priorityClassName" -}}
  {{- with get $.Values $key }}{{ $_ := set $pod $key . }}{{ end -}}
{{- end -}}
{{- $_ := set (first $pod.containers) "image" (printf "%s:%s" .Values.image.repository (include "tag" .)) -}}
{{- $_ := set (first $pod.containers) "resources" .Values.resources -}}
{{- toYaml $deployment -}}
{{- end -}}

{{/* (root, arguments, pod overrides, container overrides): the pod of a hook Job. */}}
{{- define "hookPod" -}}
{{- $pod := (include "operator" (index . 0) | fromYaml).spec.template.spec -}}
{{- $container := pick (first $pod.containers) "image" "resources" "securityContext" -}}
{{- $command := concat (list "python3" "-m" "fnplane_operator.hooks") (index . 1) -}}
{{- $own := dict "name" "hook" "command" $command "terminationMessagePolicy" "FallbackToLogsOnError" -}}
{{- $containers := list (merge $container $own (index . 3)) -}}
{{- toYaml (mergeOverwrite $pod (dict "restartPolicy" "Never" "containers" $containers) (index . 2)) -}}
{{- end -}}

{{/* (name, events, weight): the metadata of a Helm hook. */}}
{{- define "hookMetadata" -}}
name: {{ index . 0 }}
namespace: nvca-operator
annotations:
  helm.sh/hook: {{ index . 1 }}
  helm.sh/hook-weight: {{ index . 2 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end -}}

{{/* A dictionary without its empty entries. */}}
{{- define "given" -}}
{{- $given := dict -}}
{{- range $key, $value := . }}{{ if $value }}{{ $_ := set $given $key $value }}{{ end }}{{ end -}}
{{- toJson $given -}}
{{- end -}}

{{- define "networkPolicy" -}}
{{- $policies := dict -}}
{{- range $name, $given := .Values.networkPolicy.customPolicies -}}
  {{- $path := printf "networkPolicy.customPolicies.%s" $name -}}
  {{- $policy := $given -}}
  {{- if kindIs "string" $given -}}
    {{- if regexMatch `(?ms)^[a-zA-Z].*^---.*^[a-zA-Z]` $given }}{{ fail (printf "%s: give one policy under each name" $path) }}{{ end -}}
    {{- $policy = fromYaml $given -}}
  {{- end -}}
  {{- with $policy.Error }}{{ fail (printf "%s: not a YAML mapping: %s" $path .) }}{{ end -}}
  {{- if ne ($policy.kind | default "NetworkPolicy") "NetworkPolicy" }}{{ fail (printf "%s: not a NetworkPolicy" $path) }}{{ end -}}
  {{- $spec := $policy.spec | default $policy -}}
  {{- if not $spec }}{{ fail (printf "%s: it is empty" $path) }}{{ end -}}
  {{- range $key, $_ := omit $spec "podSelector" "policyTypes" "ingress" "egress" -}}
    {{- fail (printf "%s: a NetworkPolicy's spec has no field %s" $path $key) -}}
  {{- end -}}
  {{- $_ := set $policies $name $spec -}}
{{- end -}}
{{- toJson (merge (dict "customPolicies" $policies) (pick .Values.networkPolicy "clusterNetworkCIDRs")) -}}
{{- end -}}

{{/* The NVCFBackend's spec, as JSON. */}}
{{- define "spec" -}}
{{- $values := .Values -}}
{{- $plane := $values.selfManaged -}}
{{- $secrets := list -}}
{{- range $values.imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end -}}
{{- $agent := merge
  (dict "imagePullSecrets" $secrets "workload" (dict "networkPolicy" (include "networkPolicy" . | fromJson)))
  (include "given" (pick $plane "natsURL" "caBundle" "allowPlaintext") | fromJson)
  (deepCopy $values.agent) -}}
{{- $cluster := pick $values "clusterID" "clusterGroupID" "clusterName" "region" -}}
{{- toJson (dict
  "version" ($plane.nvcaVersion | default (include "tag" .))
  "nvcaImageConfig" (pick $values.image "repository")
  "accountConfig" (pick $values "ncaID")
  "clusterConfig" (set $cluster "attributes" $plane.clusterAttributes)
  "icmsConfig" (include "given" (pick $plane "icmsServiceURL" "essServiceURL" "tasksServiceURL") | fromJson)
  "miniService" (include "given" (dict "helmReValServiceURL" $plane.revalServiceURL) | fromJson)
  "featureGate" (dict "values" $plane.featureGateValues)
  "agentConfig" $agent) -}}
{{- end -}}
