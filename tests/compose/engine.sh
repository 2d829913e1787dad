# Runs dockerd until standard input closes. Usage: engine.sh CGROUP, in an empty directory and in new namespaces.
set -eu
[ "$(cat /proc/1/comm)" = catatonit ] # Outside the namespaces, what follows would change the host.

ip link set lo up
mkdir lib
mount --bind lib /var/lib
for directory in /run /var/log /etc/docker /opt/containerd; do
    mkdir -p $directory
    mount -t tmpfs tmpfs $directory
done
mount --make-rshared /

dockerd --host "unix://$PWD/docker.sock" --cgroup-parent "/$1" &
read -r _ || true
