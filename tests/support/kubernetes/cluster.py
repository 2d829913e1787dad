"""Runs a real one-node Kubernetes cluster, isolated in its own Linux namespaces.

It leaves no firewall rule, mount or process behind.
"""

import json
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.cgroups import create_cgroup, remove_cgroup
from tests.support.commands import environment
from tests.support.managed import ManagedStack
from tests.support.servers.programs import conda_environment, install_debian_packages
from tests.support.waiting import DEADLINE, until

VERSION = "1.34.3"
NODE_ADDRESS = "10.88.0.1"
PAUSE_IMAGE = "localhost/pause:1"
POD_MEMORY = 3 * 2**30
"""How many bytes of memory the one-node test cluster offers to pods, by default."""

_UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "catatonit", "--"]
_DEBIAN = {
    "/usr/lib/cni/bridge": "containernetworking-plugins",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "openssl": "openssl",
    "runc": "runc",
}


def install_kubernetes():
    """Install any missing programs for a test cluster, and return the directory of the Kubernetes binaries."""
    install_debian_packages(_DEBIAN)
    packages = [f"kubernetes-{part}={VERSION}" for part in ("server", "node", "client")]
    return conda_environment(f"kubernetes-{VERSION}", *packages, "etcd") / "bin"


class KubernetesCluster(ManagedStack):
    """A one-node cluster that runs for the duration of a `with` block.

    `images` are pairs of an image and its names, loaded before the node starts. One must be named `PAUSE_IMAGE`.
    `kubelet` overrides the kubelet's settings.
    """

    def __init__(self, host, images, *, pod_memory=POD_MEMORY, kubelet=None):
        super().__init__()
        self.host = host
        self._images = images
        self._pod_memory = pod_memory
        self._kubelet = kubelet or {}

    def _start(self):
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fnplane-kubernetes-")))
        self.variables = {
            "KUBECONFIG": self.directory / "config",
            "KUBECACHEDIR": self.directory / "cache",  # The default cache is keyed by an address that clusters share.
            "PATH": f"{install_kubernetes()}:{os.environ['PATH']}",
        }
        self._configure()
        create_cgroup(self.directory.name)
        self.callback(remove_cgroup, self.directory.name)
        log = self.directory / "log"
        with log.open("wb") as output, self.host.entered():
            # The script's standard input closes however this process ends, and that ends everything in the namespaces.
            process = subprocess.Popen(
                [*_UNSHARE, "sh", Path(__file__).with_name("cluster.sh")],
                cwd=self.directory,
                env=environment(**self.variables),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        self.enter_context(process)
        with suppress(AssertionError):
            until(lambda: (self.directory / "ready").exists() or process.poll() is not None, within=6 * DEADLINE)
        logs = [f"{path.name}: {path.read_text()[-1500:]}" for path in self.directory.glob("*log")]
        assert (self.directory / "ready").exists(), "\n".join(logs)

    def _configure(self):
        for folder in ("cni", "images"):
            (self.directory / folder).mkdir()
        for number, (image, names) in enumerate(self._images):
            image.save(self.directory / "images" / f"{number}.tar", *names)
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        (self.directory / "cni" / "pods.conflist").write_text(json.dumps(network))
        (self.directory / "containerd.toml").write_text(f"""version = 2
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE_IMAGE}"
            restrict_oom_score_adj = true
            cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{self.directory}/cni"}}
        """)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "resolvConf": "",
            "cgroupRoot": f"/{self.directory.name}",  # Kubelets that share a root remove each other's pods.
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
            "systemReserved": {"memory": str(max(0, psutil.virtual_memory().total - self._pod_memory))},
            "nodeStatusUpdateFrequency": "2s",
        }
        (self.directory / "kubelet.json").write_text(json.dumps(kubelet | self._kubelet))

    def attempt(self, *arguments, input=None):
        """Run kubectl, and return its result without checking the exit code."""
        with self.host.entered():
            return subprocess.run(
                ["kubectl", *map(str, arguments)],
                env=environment(**self.variables),
                input=input and json.dumps(input),
                capture_output=True,
                text=True,
                timeout=4 * DEADLINE,
            )

    def kubectl(self, *arguments, input=None):
        result = self.attempt(*arguments, input=input)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *resource, namespace="nvcf-backend"):
        parsed = json.loads(self.kubectl("get", *resource, "--namespace", namespace, "--output", "json"))
        return parsed.get("items", parsed)

    def create(self, manifest):
        self.kubectl("create", "--filename", "-", input=manifest)

    def patch(self, *resource, changes, namespace="nvcf-backend"):
        self.kubectl("patch", *resource, "--namespace", namespace, "--type", "merge", "--patch", json.dumps(changes))
