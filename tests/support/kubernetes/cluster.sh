# Runs a one-node Kubernetes until standard input closes, in the current directory and in new namespaces.
# It expects kubelet.json, containerd.toml, cni/ and images/ there, and makes `ready` when the node is.
set -eu
[ "$(cat /proc/1/comm)" = catatonit ] # Outside the namespaces, what follows would change the host.
NODE=10.88.0.1
wait_for() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }
start() { "$@" >"$1.log" 2>&1 & }

mkdir lib
mount --bind lib /var/lib
for directory in /run /var/log /var/lib/containerd /opt/containerd /usr/libexec/kubernetes; do
    mkdir -p $directory
    mount -t tmpfs tmpfs $directory
done
mount --make-rshared /
# The kubelet insists on these, and must not set them for the whole machine.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    file=$(mktemp -p .)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

ip link add node type bridge
ip address add $NODE/24 dev node
ip link set node up
ip route add 10.96.0.0/24 dev node
# Pods can dial out, and nothing can dial in.
iptables -t nat -A POSTROUTING -o wire -j MASQUERADE
iptables -t mangle -A PREROUTING -i wire -m conntrack --ctstate NEW -j DROP

openssl genrsa -out accounts.key 2048
openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=cluster \
    -addext subjectAltName=IP:127.0.0.1,IP:$NODE,IP:10.96.0.1,DNS:kubernetes.default.svc
echo admin-token,admin,1,system:masters >tokens
kubectl config set-cluster test --server https://127.0.0.1:6443 --certificate-authority tls.crt
kubectl config set-credentials test --token admin-token
kubectl config set-context test --cluster test --user test
kubectl config use-context test

start etcd --data-dir /run/etcd
start containerd --config containerd.toml
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE \
    --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens --authorization-mode RBAC \
    --service-cluster-ip-range 10.96.0.0/24 --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
wait_for ctr version
for archive in images/*; do ctr --namespace k8s.io images import "$archive" && rm "$archive"; done
wait_for kubectl get --raw /readyz

# With the long grace period, nodes that have no kubelet stay ready.
start kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --root-ca-file tls.crt \
    --service-account-private-key-file accounts.key --node-monitor-grace-period 1h
start kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false
start kubelet --kubeconfig "$KUBECONFIG" --config kubelet.json --hostname-override real --node-ip $NODE
start kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override real --cluster-cidr 10.244.0.0/24 \
    --conntrack-max-per-core 0 --oom-score-adj 0
wait_for kubectl wait --for condition=Ready node/real
wait_for kubectl get serviceaccount default
touch ready
read -r _ || true
