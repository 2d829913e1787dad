"""Implements `fnplane cluster install` and `fnplane cluster uninstall`.

They create and delete fnplane's Kubernetes operator, and the `NVCFBackend` custom resource from which the operator sets
up the cluster's agent.
"""

import asyncio
import json
import sys
import time
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, NonNegativeInt

from fnplane.admin.cluster.handoff import HandoffFile
from fnplane.admin.cluster.kubectl import Kubectl
from fnplane_contracts.errors import Misconfigured
from fnplane_core.settings import Settings, load, split_commas
from fnplane_kube.client import Manifest
from fnplane_kube.names import OPERATOR_NAMESPACE, WORKLOAD_NAMESPACE
from fnplane_operator.backend import NVCFBackend, effective_spec

_BACKENDS = ("nvcfbackends.nvcf.nvidia.io", f"--namespace={OPERATOR_NAMESPACE}")
_OPERATOR = ("deployment/nvca-operator", f"--namespace={OPERATOR_NAMESPACE}")
_APPLY = ("apply", "--server-side", "--force-conflicts", "--field-manager=fnplane-install", "--filename=-")


class UninstallSettings(Settings):
    """The settings of `fnplane cluster uninstall`."""

    context: str | None = None
    """The kube context. The default is the current one."""
    wait_seconds: NonNegativeInt = 600
    """How many seconds to wait for each step to finish."""


class InstallSettings(UninstallSettings):
    """The settings of `fnplane cluster install`."""

    image: str = Field(pattern=r"^[^\s@]+:\w[\w.-]*$")
    """An fnplane image that the cluster can pull, as `REPOSITORY:TAG`."""
    image_pull_secret: str | None = None
    """The name of the Kubernetes Secret for pulling fnplane's image."""
    allowed_hosts: str = ""
    """The private registries and endpoints that functions may use, comma-separated."""
    dry_run: bool = False
    """Print the manifests, and change nothing."""


async def install(file: Path, options: Mapping[str, Any]) -> None:
    """Install fnplane on a Kubernetes cluster.

    `file` is the handoff file that `fnplane cluster register` wrote. This applies the Kubernetes operator, and the
    `NVCFBackend` custom resource from which the operator sets up the agent. It then waits until the agent is healthy,
    unless the setting `wait_seconds` is 0.
    """
    settings, handoff = load(InstallSettings, **options), HandoffFile.read(file)
    manifests, backend = _operator_manifests(settings), _backend_manifest(handoff, settings)
    effective_spec(backend["spec"])
    if settings.dry_run:
        print(yaml.safe_dump_all([*manifests, backend], sort_keys=False), end="")
        return
    kubectl = Kubectl.select_and_print(settings.context)
    if kubectl.find("customresourcedefinition", _BACKENDS[0]):
        for other in (kubectl.find(*_BACKENDS) or {"items": []})["items"]:
            if other["metadata"]["name"] != backend["metadata"]["name"]:
                raise Misconfigured(f"This cluster already runs as {other['metadata']['name']}. Is --context right?")
    kubectl.run(*_APPLY, input=_as_list_json(manifests))
    kubectl.run("wait", "--for=condition=Established", "customresourcedefinition", _BACKENDS[0])
    if topologies := _topology_manifests(kubectl):
        try:
            kubectl.run(*_APPLY, input=_as_list_json(topologies))
        except Misconfigured as error:  # Another project owns these schemas, and the install works without them.
            print(f"Warning: the topology for gang scheduling was rejected. {error}", file=sys.stderr)
    if settings.wait_seconds:  # Check that the operator starts with the new image before a running agent is replaced.
        print("Waiting for the operator's pod.", file=sys.stderr)
        kubectl.run("rollout", "status", *_OPERATOR, f"--timeout={settings.wait_seconds}s")
    kubectl.run(*_APPLY, input=json.dumps(backend))
    if settings.wait_seconds:
        await _wait_until_healthy(kubectl, backend["metadata"]["name"], settings.wait_seconds)


async def uninstall(options: Mapping[str, Any]) -> None:
    """Drain the cluster's instances, and delete fnplane's agent and Kubernetes operator.

    The namespace in which instances run is deleted too, unless it holds PersistentVolumeClaims. The cluster stays
    registered with the control plane.
    """
    settings = load(UninstallSettings, **options)
    kubectl, timeout = Kubectl.select_and_print(settings.context), f"--timeout={settings.wait_seconds}s"
    if kubectl.find("customresourcedefinition", _BACKENDS[0]):
        print("Draining the cluster's instances.", file=sys.stderr)
        kubectl.run("delete", *_BACKENDS, "--all", timeout)
    to_delete = [*_operator_manifests(None), *_topology_manifests(kubectl)]
    if kubectl.find("persistentvolumeclaims", f"--namespace={WORKLOAD_NAMESPACE}"):
        print(f"The namespace {WORKLOAD_NAMESPACE} stays, as it has volume claims.", file=sys.stderr)
        to_delete = [manifest for manifest in to_delete if manifest["metadata"]["name"] != WORKLOAD_NAMESPACE]
    kubectl.run("delete", "--ignore-not-found", "--filename=-", timeout, input=_as_list_json(to_delete))
    print("Uninstalled. The cluster is still registered, and can be installed again from the same file.")


def _operator_manifests(settings: InstallSettings | None) -> list[Manifest]:
    """Return the operator's Kubernetes manifests.

    Unless `settings` is None, it supplies the operator's image and image pull secret.
    """
    objects = list(yaml.safe_load_all((files("fnplane_operator") / "install.yaml").read_bytes()))
    if settings:
        (pod,) = (manifest["spec"]["template"]["spec"] for manifest in objects if manifest["kind"] == "Deployment")
        pod["containers"][0]["image"] = settings.image
        pod["imagePullSecrets"] = [{"name": settings.image_pull_secret}] if settings.image_pull_secret else []
    return objects


def _topology_manifests(kubectl: Kubectl) -> list[Manifest]:
    """Return the manifests that tell gang schedulers (KAI and Grove) which nodes are connected by NVLink.

    A gang scheduler places a group of pods together. A scheduler's manifest is included only if the cluster has the
    CustomResourceDefinition for it.
    """
    crd_specs = (crd["spec"] for crd in kubectl.run_json("get", "customresourcedefinitions", "--output=json")["items"])
    served = {
        (f"{crd['group']}/{version['name']}", crd["names"]["kind"]) for crd in crd_specs for version in crd["versions"]
    }
    objects = yaml.safe_load_all((files("fnplane_operator") / "topology.yaml").read_bytes())
    return [manifest for manifest in objects if (manifest["apiVersion"], manifest["kind"]) in served]


def _backend_manifest(handoff: HandoffFile, settings: InstallSettings) -> Manifest:
    repository, _, tag = settings.image.rpartition(":")
    spec: Manifest = {"version": tag, "nvcaImageConfig": {"repository": repository}} | handoff.backend_spec()
    spec["agentConfig"]["imagePullSecrets"] = [settings.image_pull_secret] if settings.image_pull_secret else []
    spec["agentConfig"]["allowedHosts"] = split_commas(settings.allowed_hosts)
    metadata = {"name": handoff.cluster_name or str(handoff.cluster_id), "namespace": OPERATOR_NAMESPACE}
    return {"apiVersion": NVCFBackend.api_version, "kind": NVCFBackend.__name__, "metadata": metadata, "spec": spec}


def _as_list_json(objects: list[Manifest]) -> str:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


async def _wait_until_healthy(kubectl: Kubectl, name: str, seconds: int) -> None:
    deadline, last_message = time.monotonic() + seconds, ""
    while time.monotonic() < deadline:
        backend = kubectl.run_json("get", *_BACKENDS, name, "--output=json")
        status = backend.get("status", {})
        if status.get("observedGeneration") != backend["metadata"]["generation"]:
            status = {"message": f"Waiting for the operator's pod in the namespace {OPERATOR_NAMESPACE}."}
        if status.get("refused"):
            raise Misconfigured(status["message"])
        if status.get("agentStatus") == "healthy":
            capacity = ", ".join(f"{usage['capacity']} {gpu}" for gpu, usage in status["gpuUsage"].items())
            print(f"The agent of {name} is healthy, and offers {capacity or 'nothing yet'}.")
            return
        if last_message != (last_message := status["message"]):
            print(last_message, file=sys.stderr)
        await asyncio.sleep(1)
    raise Misconfigured(f"The agent is not healthy after {seconds} s. {last_message}")
