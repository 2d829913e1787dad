"""A Kubernetes cluster for testing the installation of fnplane's Helm charts.

It has DNS, persistent volumes, and locally built substitutes for the images of the third-party servers.
"""

import base64
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tests.support.cgroups import SERVING_WEIGHT, set_cpu_weight
from tests.support.commands import environment
from tests.support.helm.cli import HELM_VERSIONS, install_helm
from tests.support.kubernetes import dns, images
from tests.support.kubernetes.cluster import NODE_ADDRESS, PAUSE_IMAGE, KubernetesCluster, install_kubernetes
from tests.support.kubernetes.rig import CLUSTER_NAME, IMAGE, NEXT_IMAGE
from tests.support.managed import ManagedStack
from tests.support.network import NamespaceHost
from tests.support.plane import Plane
from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import DEADLINE

HELM = os.getenv("FNPLANE_TEST_HELM", HELM_VERSIONS[-1])
GATEWAY_PORT, GRPC_PORT, NATS_PORT = 30080, 30081, 30222
URL = f"https://{NODE_ADDRESS}:{GATEWAY_PORT}"
ECHO = "docker.io/library/fnplane-echo:local"

_SERVERS = ("cassandra", "nats", "openbao")
_TLS_SERVERS = {"cassandra": ("cassandra.cassandra-system", 9042), "openbao": ("openbao-server.vault-system", 8200)}
_PLAIN_EXCHANGES = {
    "cassandra": (bytes.fromhex("04 00 0000 05 00000000"), bytes.fromhex("84 00 0000 06")),  # OPTIONS, and SUPPORTED.
    "openbao": (b"GET /v1/sys/seal-status HTTP/1.0\r\n\r\n", b"HTTP/1.0 200"),
}
VALUES = {
    "tls": {"ipAddresses": [NODE_ADDRESS]},
    "defaults": {"resources": {"requests": {"cpu": "10m"}}},
    "invocation": {"resources": {"requests": {"cpu": "100m"}}},
    "addons": {"nvcfUi": {"enabled": True}},
    "apikeys": {"openAdmin": False},
    "gateway": {"service": {"type": "NodePort", "nodePort": GATEWAY_PORT}},
    "grpcproxy": {"service": {"type": "NodePort", "nodePort": GRPC_PORT}},
    **{server: {"image": f"localhost/{server}:1"} for server in _SERVERS},
}
VALUES["nats"]["service"] = {"type": "NodePort", "nodePort": NATS_PORT}


class HelmStack(ManagedStack):
    """A Kubernetes cluster on which a test can install the charts as `make k3d-up` installs them.

    The constructor starts nothing. A `with` block starts the cluster, with DNS and volumes but no chart. `bring_up()`
    then installs the control plane and the compute plane, and sets `plane`.

    Inside the `with` block, this thread is in the network namespace of the cluster's node.
    """

    def __init__(self, directory, more_images=()):
        super().__init__()
        self.directory = directory
        self._more_images = more_images

    def _start(self):
        install_kubernetes()
        install_debian_packages({"curl": "curl", "/usr/sbin/dnsmasq": "dnsmasq-base"})
        self._helms = {version: install_helm(version) for version in {*HELM_VERSIONS, HELM}}
        preloaded = [(images.pause(), [PAUSE_IMAGE]), (images.fnplane(), [IMAGE, NEXT_IMAGE]), (images.echo(), [ECHO])]
        preloaded += [(getattr(images, server)(), [f"localhost/{server}:1"]) for server in _SERVERS]
        preloaded += self._more_images
        host = self.enter_context(closing(NamespaceHost()))
        kubelet = dns.KUBELET | {"syncFrequency": "10s"}  # Sync often, so that a changed Secret soon reaches its pods.
        self.cluster = self.enter_context(KubernetesCluster(host, preloaded, pod_memory=12 * 2**30, kubelet=kubelet))
        self.enter_context(dns.cluster_dns(self.cluster))
        self.enter_context(host.entered())
        self.add_volumes(3)

    def add_volumes(self, count):
        """Create local PersistentVolumes, because the cluster has no provisioner."""
        node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"generateName": "local-"}}
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteOnce"]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [node]}}
        paths = [tempfile.mkdtemp(dir=self.cluster.directory) for _ in range(count)]
        self.cluster.create(as_list(volume | {"spec": spec | {"local": {"path": path}}} for path in paths))

    def attempt(self, *command, helm=HELM, image=IMAGE):
        path = f"{self._helms[helm].parent}:{Path(sys.executable).parent}:{self.cluster.variables['PATH']}"
        variables = {"PATH": path, "STATE": self.directory, "IMAGE": image, "ECHO_IMAGE": ECHO, "PLANE": URL}
        return subprocess.run(
            list(map(str, command)),
            env=environment(**self.cluster.variables | variables),
            capture_output=True,
            text=True,
            timeout=15 * DEADLINE,
        )

    def step(self, name, *arguments, source=images.ROOT, **options):
        """Run one step of helm/k3d/steps.sh, the script behind `make k3d-up`, and return the finished process.

        The exit code is not checked. Pass the result to `assert_success` for that.
        """
        return self.attempt(source / "helm/k3d/steps.sh", name, "test", *arguments, **options)

    def install(self, *arguments, **options):
        """Install or upgrade the control plane's chart, and return the result without checking the exit code."""
        (values := self.directory / "values.json").write_text(json.dumps(VALUES))
        return self.step("control-plane", "--values", values, "--timeout", "10m", *arguments, **options)

    def bring_up(self, **options):
        """Install the control plane and the compute plane with the steps of `make k3d-up`, and call a function."""
        self.assert_success(self.step("fake-gpus", **options))
        self.assert_success(self.install(**options))
        set_cpu_weight(self.cluster.directory.name, SERVING_WEIGHT)
        self.assert_success(self.step("join", "test", CLUSTER_NAME, **options))
        self.echo = re.search(r"(\S+) answers", self.assert_success(self.step("call", CLUSTER_NAME, **options)))[1]
        self.plane = self.connect()

    def assert_success(self, result):
        assert result.returncode == 0, f"{result.stderr}\n{self._diagnostics()}"
        return result.stdout

    def connect(self):
        authority = self.cluster.get("configmap", "fnplane-trust", namespace="nvcf")["data"]["ca.crt"]
        self.trust = ssl.create_default_context(cadata=authority)
        secret = self.secret("fnplane-apikeys", "api-keys")["fnplane_bootstrap_secret"]
        return self.enter_context(closing(Plane(URL, self.directory, bootstrap_secret=secret, verify=self.trust)))

    def secret(self, name, namespace):
        data = self.cluster.get("secret", name, namespace=namespace)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def get_all(self, kind, selector="app.kubernetes.io/part-of=fnplane"):
        """Return the objects of a kind that match the selector, from every namespace."""
        return self.cluster.get(kind, "--all-namespaces", "--selector", selector)

    def address_of(self, name):
        """Return the IP address of one pod of the service or server `name`, skipping pods that are being deleted."""
        pods = self.get_all("pods", f"app.kubernetes.io/name={name}")
        return next(pod["status"]["podIP"] for pod in pods if "deletionTimestamp" not in pod["metadata"])

    def certificate_of(self, server):
        """Connect to the chart's `cassandra` or `openbao` server over TLS, and return its certificate as PEM.

        The certificate is verified with the same authority and host name that fnplane's services use.
        """
        host, port = _TLS_SERVERS[server]
        with (
            socket.create_connection((self.address_of(server), port), DEADLINE) as connection,
            self.trust.wrap_socket(connection, server_hostname=f"{host}.svc.cluster.local") as secured,
        ):
            return ssl.DER_cert_to_PEM_cert(secured.getpeercert(binary_form=True))

    def accepts_plaintext(self, server):
        """Return whether the bundled `cassandra` or `openbao` responds to a request without TLS."""
        request, response = _PLAIN_EXCHANGES[server]
        with socket.create_connection((self.address_of(server), _TLS_SERVERS[server][1]), DEADLINE) as connection:
            connection.sendall(request)
            with suppress(ConnectionResetError):
                return connection.recv(1024).startswith(response)
        return False

    def assert_accepts(self, objects):
        """Assert that the Kubernetes API server would accept each object, using a dry run of `kubectl create`.

        An AlreadyExists error counts as acceptance, because the server validates an object before it checks for that.
        """
        distinct = {json.dumps(each): each for each in objects}.values()
        result = self.cluster.attempt("create", "--dry-run=server", "--filename", "-", input=as_list(distinct))
        assert not [line for line in result.stderr.splitlines() if "(AlreadyExists)" not in line], result.stderr
        assert len(result.stdout.splitlines()) + len(result.stderr.splitlines()) == len(distinct)

    def _diagnostics(self):
        sections = [self.cluster.kubectl("get", "pods", "--all-namespaces")]
        for pod in self.cluster.get("pods", "--all-namespaces"):
            if not all(each["ready"] for each in pod["status"].get("containerStatuses", ())):
                name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
                logs = self.cluster.attempt("logs", name, "--namespace", namespace, "--all-containers", "--tail", 15)
                sections.append(f"{name}: {logs.stdout}{logs.stderr}")
        return "\n".join(sections)


def as_list(objects):
    return {"apiVersion": "v1", "kind": "List", "items": list(objects)}
