#!/usr/bin/env bash
# Implements `make k3d-up` and `make k3d-down`. Only this script needs k3d and Docker; the other steps are in steps.sh.
set -euo pipefail

HERE=$(cd "$(dirname "$0")" && pwd)
export IMAGE=fnplane:local ECHO_IMAGE=fnplane-echo:local
: "${COMPUTE:=1}"
CONTROL=ncp-local-cp

steps() { "$HERE/steps.sh" "$@"; }

cluster() {
    k3d cluster get "$1" >/dev/null 2>&1 ||
        k3d cluster create "$1" --image rancher/k3s:v1.34.3-k3s1 --network ncp-local \
            --k3s-arg '--disable=traefik@server:*' --kubeconfig-switch-context=false "${@:2}"
    k3d image import "$IMAGE" "$ECHO_IMAGE" --cluster "$1"
}

up() {
    [[ $COMPUTE =~ ^(0|[1-9][0-9]*)$ ]] || { echo "COMPUTE must be a number of clusters, not '$COMPUTE'." >&2; exit 2; }
    for program in docker k3d kubectl helm curl fnplane; do
        command -v $program >/dev/null || { echo "This needs $program on the PATH." >&2; exit 2; }
    done
    docker build --tag "$IMAGE" "$HERE/../.."
    docker build --tag "$ECHO_IMAGE" "$HERE/../../examples/echo"
    # A new image gets a new tag, so that running this again upgrades the pods.
    id=$(docker image inspect "$IMAGE" --format '{{ slice .Id 7 19 }}')
    docker tag "$IMAGE" "$IMAGE-$id"
    IMAGE=$IMAGE-$id

    cluster $CONTROL --port 127.0.0.1:8080:8080@loadbalancer --port 127.0.0.1:10081:10081@loadbalancer
    steps control-plane k3d-$CONTROL
    [ "$COMPUTE" != 0 ] || compute $CONTROL
    address=$(docker inspect k3d-$CONTROL-server-0 --format '{{ (index .NetworkSettings.Networks "ncp-local").IPAddress }}')
    # An instance's network policy sees the private address behind each alias, so that address must be allowed.
    way="{egress: [{to: [{ipBlock: {cidr: $address/32}}], ports: [{port: 8080}, {port: 4222}]}], policyTypes: [Egress]}"
    for ((n = 1; n <= COMPUTE; n++)); do
        cluster ncp-local-compute-$n
        steps aliases k3d-ncp-local-compute-$n "$address"
        compute ncp-local-compute-$n --set-literal "networkPolicy.customPolicies.aliases=$way"
    done
    echo "The control plane is at https://localhost:8080, and its CA certificate is in $HERE/state/ca.crt."
}

compute() {
    steps fake-gpus "k3d-$1"
    steps join "k3d-$1" k3d-$CONTROL "$@"
    steps call k3d-$CONTROL "$1"
}

down() {
    clusters=$(k3d cluster list --no-headers)
    for name in $(awk '$1 ~ /^ncp-local-(cp|compute-[0-9]+)$/ { print $1 }' <<<"$clusters"); do
        k3d cluster delete "$name"
    done
    rm -rf "$HERE/state"
}

case "${1:-}" in
up | down) "$1" ;;
*) echo "Usage: [COMPUTE=N] $0 up | down" >&2 && exit 2 ;;
esac
