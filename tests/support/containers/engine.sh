# Runs its arguments for each line of standard input, until that closes. Start it in an empty directory and new namespaces.
set -eu
[ "$(cat /proc/1/comm)" = catatonit ] # Outside the namespaces, what follows would change the host.

mkdir lib
mount --bind lib /var/lib
for directory in /run /dev/shm /var/log /etc/docker /etc/cni /opt/containerd; do
    mkdir -p $directory
    mount -t tmpfs tmpfs $directory
done
mkdir cdi /run/cdi
mount --bind cdi /run/cdi
mount --make-rshared /

while read -r _; do
    "$@" &
done
