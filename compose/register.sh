# Registers the cluster "local" once, and saves its key in the agent's volume.
set -eu
umask 077
[ ! -e /agent/fnplane_cluster_key ] || exit 0

# --replace-key, in case an earlier attempt registered the cluster but did not save its key.
register() {
    fnplane cluster register local --region local --replace-key --server http://gateway:8080 --allow-plaintext
}

# A control plane that has just started on a busy machine can respond with 503, so make up to ten attempts.
failures=0
until line=$(register); do
    failures=$((failures + 1))
    [ "$failures" -lt 10 ] || exit 1
    sleep 3
done
variable=${line%% *}
echo "${variable#FNPLANE_CLUSTER_KEY=}" > /agent/.draft
mv /agent/.draft /agent/fnplane_cluster_key
