# Registers the cluster "local" once, and saves its key in the agent's volume.
set -eu
umask 077
[ ! -e /agent/fnplane_cluster_key ] || exit 0

# --replace-key, in case an earlier run was stopped before it had saved the key.
line=$(fnplane cluster register local --region local --replace-key --server http://gateway:8080 --allow-plaintext)
variable=${line%% *}
echo "${variable#FNPLANE_CLUSTER_KEY=}" > /agent/.draft
mv /agent/.draft /agent/fnplane_cluster_key
