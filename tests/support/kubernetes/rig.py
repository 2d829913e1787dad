"""A control plane and a Kubernetes cluster, each on its own simulated host.

The cluster connects out to the control plane, and the control plane never connects to the cluster.
"""

import json
import shlex
from contextlib import closing, contextmanager
from functools import cached_property, partial

from tests.support import waiting
from tests.support.commands import fnplane
from tests.support.containers.agent_host import add_registry_credential
from tests.support.containers.python_image import PYTHON_VERSION, python_image
from tests.support.containers.registry import Registry
from tests.support.containers.stand_in import stand_in_image
from tests.support.kubernetes import images
from tests.support.kubernetes.cluster import PAUSE_IMAGE, KubernetesCluster, install_kubernetes
from tests.support.live_files import matching
from tests.support.managed import ManagedStack
from tests.support.network import NamespaceHost, ip
from tests.support.plane import ok
from tests.support.reval.charts import helm_program, helm_settings
from tests.support.second_machine import AGENT_ADDRESS, PLANE_ADDRESS, TlsUp
from tests.support.teams import Team

CLUSTER_NAME = "gpu-a"
IMAGE, NEXT_IMAGE = "localhost/fnplane:1", "localhost/fnplane:2"
REGISTRY_USERS = {"dev": "pass:word"}
H100 = {"gpu": "H100", "instanceType": "NCP.GPU.H100_1x"}
GPU_LABELS = {
    "nvidia.com/gpu.present": "true",
    "nvidia.com/gpu.product": "NVIDIA-H100-SXM4-80GB",
    "nvidia.com/gpu.memory": "81559",
}
TELEMETRY_PORT = 4318
BACKEND = ("nvcfbackend", CLUSTER_NAME)

# Poll slowly, because each check may run kubectl.
until = partial(waiting.until, within=2 * waiting.DEADLINE, every=0.15)


class KubernetesRig(ManagedStack):
    """A control plane, a Kubernetes cluster, and registries for images and charts.

    The constructor starts nothing. A `with` block starts every part, but the cluster is not registered and has no
    agent until the test calls `join()`.

    Inside the `with` block, this thread is in the network namespace of the control plane's host.
    """

    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def _start(self):
        install_kubernetes()
        fnplane_image, function, registry = (
            images.fnplane(),
            stand_in_image(),
            Registry(port=5000, logins=REGISTRY_USERS),
        )
        charts = Registry(PLANE_ADDRESS, 5001, REGISTRY_USERS)
        helm = helm_settings(charts)
        preloaded = [(images.pause(), [PAUSE_IMAGE]), (fnplane_image, [IMAGE, NEXT_IMAGE])]
        self.home, self.host = (
            self.enter_context(closing(NamespaceHost())),
            self.enter_context(closing(NamespaceHost())),
        )
        self.home.wire(PLANE_ADDRESS, self.host, AGENT_ADDRESS)
        self.cluster = self.enter_context(KubernetesCluster(self.host, preloaded))
        with self.host.entered():
            self.registry = self.enter_context(registry)
            self.image = registry.push(function, "acme/model:1")
        self.cluster.patch("node", "real", changes={"metadata": {"labels": GPU_LABELS}})
        gpus = {"status": {"capacity": {"nvidia.com/gpu": "4"}}}
        self.cluster.patch("node", "real", "--subresource", "status", changes=gpus)

        self.enter_context(self.home.entered())
        up = TlsUp(self.directory)
        up.settings |= {"scaling_step_seconds": 1, "scaling_sample_seconds": 1, "cluster_silence": "PT15S"}
        up.settings["allowed_hosts"] = PLANE_ADDRESS
        up.settings |= {"base_image": f"{registry.host}/library/python:{{python}}", "base_python": PYTHON_VERSION}
        self.charts = self.enter_context(charts)
        up.settings |= helm | {"PATH": f"{up.settings['PATH']}:{helm_program().parent}"}
        self.up = self.enter_context(up)
        self.plane = up.plane
        self.handoff = self.directory / "handoff.yaml"
        self.trust = up.certificates.client_context()

    @property
    def bootstrap_secret(self):
        """The control plane's current bootstrap secret. A restore replaces it."""
        return (self.up.data_dir / "bootstrap-secret").read_text().strip()

    def command(self, *arguments, **settings):
        """Run `fnplane` on the cluster's host with the cluster's kubeconfig, and return the finished process.

        The command can also reach the control plane, but has no token for it unless the caller passes `token`. The exit
        code is not checked.
        """
        with self.host.entered():
            return fnplane(*arguments, **self.cluster.variables, **settings)

    def register(self, *options, name=CLUSTER_NAME):
        plane = ["--server", self.plane.url, "--ca-file", self.up.certificates.ca_file]
        target_options = ["--context", "test", "--output", self.handoff]
        return self.command("cluster", "register", name, *plane, *target_options, *options, token=self.plane.token)

    def join(self):
        """Register the cluster, and run the install command that registration prints."""
        self.registered = self.register()
        assert self.registered.returncode == 0, self.registered.stderr
        _, *arguments = shlex.split(self.registered.stdout.replace("IMAGE:TAG", IMAGE))
        self.installed = self.command(*arguments, *self.allowed_hosts)
        assert self.installed.returncode == 0, self.installed.stderr

    @property
    def allowed_hosts(self):
        """The command-line options for installing an agent that may reach the test's registry and telemetry endpoint.

        Both have private addresses, which the agent blocks by default.
        """
        return "--allowed-hosts", f"{self.registry.host},{PLANE_ADDRESS}:{TELEMETRY_PORT}"

    def push_image(self, image, name):
        with self.host.entered():
            return self.registry.push(image, name)

    @cached_property
    def base_image(self):
        """The default base image of bundles. It is pushed on first use, and an account needs a credential for it."""
        return self.push_image(python_image(), f"library/python:{PYTHON_VERSION}")

    def new_team(self):
        """Return a new team that may use the cluster, and pull from its registry."""
        team, view = Team(self.plane), self.view()
        path = f"/v1/accounts/nvcf-default/clusters/{view['clusterId']}"
        ok(self.plane.http.patch(path, json={"authorizedNCAIds": [*view["authorizedNCAIds"], team.id]}))
        add_registry_credential(self.plane, self.registry, "dev", REGISTRY_USERS["dev"], team=team)
        return team

    def cached_bundles(self, pattern):
        """Return the paths that match a glob pattern in any account's part of the node's cache of bundles."""
        return matching(self.cluster.directory / "lib/fnplane/bundles", f"*/{pattern}")

    def set_disk_reserve(self, fraction):
        """Set how much of the node's disk the cache of bundles leaves free. `override` does not undo this."""
        changes = {"spec": {"agentConfig": {"workload": {"bundleCache": {"diskReserve": fraction}}}}}
        self.cluster.patch(*BACKEND, changes=changes, namespace="nvca-operator")
        self.until_healthy()

    def view(self, name=CLUSTER_NAME):
        """Return the cluster as the control plane's API lists it."""
        listed = ok(self.plane.http.get("/v1/accounts/nvcf-default/clusters"))
        return next(each for each in listed if each["clusterName"] == name)

    def backend(self):
        return self.cluster.get(*BACKEND, namespace="nvca-operator")

    def status(self):
        """Return the status of the NVCFBackend, the custom resource from which the operator installs the agent.

        First wait until the operator has observed the resource's current generation.
        """
        backend = until(lambda: _if_observed(self.backend()))
        return backend["status"]

    def override(self, overrides, *, until_healthy=True):
        """Replace the agent's setting overrides, which are `spec.overrides` in the NVCFBackend resource.

        If `until_healthy` is true, also wait until the agent is healthy, and assert that the operator refused no
        setting.
        """
        patch = json.dumps([{"op": "add", "path": "/spec/overrides", "value": overrides}])
        self.cluster.kubectl("patch", *BACKEND, "--namespace", "nvca-operator", "--type", "json", "--patch", patch)
        if until_healthy:
            self.until_healthy()

    def until_healthy(self):
        until(lambda: self.status()["agentStatus"] == "healthy")
        assert not self.status()["refused"], self.status()["message"]

    def agent_pod(self):
        (pod,) = until(lambda: len(pods := self.cluster.get("pods", namespace="nvca-system")) == 1 and pods)
        return pod

    def pods(self, function):
        return self.cluster.get("pods", "--selector", f"function-version-id={function.version_id}")

    def function(self, **fields):
        definition = {"name": "model", "inferenceUrl": "/inspect", "inferencePort": 8000, "containerImage": self.image}
        return self.plane.register(definition | fields)

    @contextmanager
    def cut_off(self):
        with self.host.entered():
            ip("link", "set", "wire", "down")
        try:
            yield
        finally:
            with self.host.entered():
                ip("link", "set", "wire", "up")


def _if_observed(backend):
    return backend.get("status", {}).get("observedGeneration") == backend["metadata"]["generation"] and backend
