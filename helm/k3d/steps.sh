#!/usr/bin/env bash
# The steps of `make k3d-up` that work on any Kubernetes. Each names its kube context:
#   steps.sh control-plane CONTEXT [HELM OPTION...]
#   steps.sh aliases CONTEXT ADDRESS                              the control plane's names, for another cluster
#   steps.sh fake-gpus CONTEXT                                    eight H100s on each node
#   steps.sh join CONTEXT PLANE_CONTEXT NAME [HELM OPTION...]     register a cluster, and install the compute plane
#   steps.sh call PLANE_CONTEXT NAME                              deploy the echo example there, and call it
set -euo pipefail

HERE=$(cd "$(dirname "$0")" && pwd)
: "${IMAGE:=fnplane:local}" "${ECHO_IMAGE:=fnplane-echo:local}"
: "${PLANE:=https://localhost:8080}" "${AGENT_PLANE:=https://gateway.nvcf.svc.cluster.local:8080}"
: "${STATE:=$HERE/state}" # Holds the control plane's CA certificate and the clusters' values files.
mkdir -p "$STATE"

control-plane() {
    helm upgrade --install fnplane "$HERE/../control-plane" --kube-context "$1" --namespace nvcf --create-namespace \
        --values "$HERE/control-plane.yaml" --wait --timeout 20m \
        --set-string "global.image.repository=${IMAGE%:*},global.image.tag=${IMAGE##*:}" "${@:2}"
}

aliases() {
    sed "s/ADDRESS/$2/" "$HERE/aliases.yaml" | kubectl --context "$1" apply --filename -
}

fake-gpus() {
    local nodes node
    nodes=$(kubectl --context "$1" get nodes --output name)
    for node in $nodes; do
        kubectl --context "$1" label "$node" --overwrite \
            nvidia.com/gpu.present=true nvidia.com/gpu.product=NVIDIA-H100-SXM4-80GB nvidia.com/gpu.memory=81559
        kubectl --context "$1" patch "$node" --subresource status --type merge \
            --patch '{"status": {"capacity": {"nvidia.com/gpu": "8"}}}'
    done
}

join() {
    local handoff=$STATE/$3-register-values.yaml
    log_in "$2"
    FNPLANE_TOKEN=$token fnplane cluster register "$3" --context "$1" --replace-key --output "$handoff" \
        --server "$PLANE" --agent-server "$AGENT_PLANE" --ca-file "$STATE/ca.crt" >/dev/null
    helm upgrade --install fnplane-compute "$HERE/../compute-plane" --kube-context "$1" \
        --namespace nvca-operator --create-namespace --values "$handoff" --values "$HERE/compute-plane.yaml" \
        --set-string "image.repository=${IMAGE%:*},image.tag=${IMAGE##*:}" "${@:4}"
    kubectl --context "$1" --namespace nvca-operator wait nvcfbackend "$3" --timeout 5m \
        --for 'jsonpath={.status.agentStatus}=healthy'
}

call() {
    local version answer
    log_in "$1"
    version=$(ask /v2/nvcf/functions '' --get | python3 -c 'import json, sys
for it in json.load(sys.stdin)["functions"]:
    if it["name"] == sys.argv[1] and it["status"] == "ACTIVE":
        print("functions/{id}/versions/{versionId}".format(**it))
        break' "echo-$2")
    [ -n "$version" ] || deploy "$2"
    answer=$(ask "/v2/nvcf/pexec/$version" "{\"hello\": \"$2\"}" --header 'nvcf-poll-seconds: 300')
    echo "$version answers: $answer"
    [ "$answer" = "{\"hello\": \"$2\"}" ]
}

# Deploys a function, and sets the variable `version`.
deploy() {
    local made place
    made=$(ask /v2/nvcf/functions "{\"name\": \"echo-$1\", \"containerImage\": \"$ECHO_IMAGE\",
        \"inferenceUrl\": \"/echo\", \"inferencePort\": 8000}")
    version=functions/$(field function id <<<"$made")/versions/$(field function versionId <<<"$made")
    place="\"gpu\": \"H100\", \"instanceType\": \"NCP.GPU.H100_1x\", \"clusters\": [\"$1\"]"
    ask "/v2/nvcf/deployments/$version" \
        "{\"deploymentSpecifications\": [{$place, \"minInstances\": 1, \"maxInstances\": 1}]}" >/dev/null
    for _ in {1..300}; do # Until its first instance is ready, a version takes no calls.
        [ "$(ask "/v2/nvcf/deployments/$version" '' --get | field deployment functionStatus)" = DEPLOYING ] || break
        sleep 1
    done
}

log_in() {
    kubectl --context "$1" --namespace nvcf get configmap fnplane-trust --output 'jsonpath={.data.ca\.crt}' >"$STATE/ca.crt"
    token=$(kubectl --context "$1" --namespace api-keys get secret fnplane-apikeys \
        --output 'go-template={{ .data.fnplane_bootstrap_secret | base64decode }}')
    # A load balancer can lag behind the pods.
    curl --silent --show-error --fail --noproxy '*' --cacert "$STATE/ca.crt" "$PLANE/health" --output /dev/null \
        --retry 60 --retry-delay 1 --retry-all-errors
    token=$(ask /v1/admin/keys '{}' | field value)
}

# Calls the API. The token is passed through a file descriptor, because any user can read a process's arguments.
ask() {
    local answer
    answer=$(curl --silent --show-error --fail-with-body --noproxy '*' --cacert "$STATE/ca.crt" "$PLANE$1" --data "$2" \
        --header 'content-type: application/json' --header @<(echo "authorization: Bearer $token") "${@:3}") ||
        { echo "$1: $answer" >&2; return 1; }
    echo "$answer"
}

field() {
    python3 -c 'import functools, json, sys; print(functools.reduce(dict.get, sys.argv[1:], json.load(sys.stdin)))' "$@"
}

case "${1:-}" in
control-plane | aliases | fake-gpus | join | call) "$@" ;;
*) sed -n '2,7s/^# //p' "$0" >&2 && exit 2 ;;
esac
