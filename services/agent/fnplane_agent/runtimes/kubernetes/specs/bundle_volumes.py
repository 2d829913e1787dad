"""Gives a pod its instance's bundle and Python environment.

A first init container, from fnplane's image, downloads the bundle and fills the working directory. A second, from the
instance's own image, installs the environment. Installing runs the account's code, so that container gets no more than
the instance does, except that it may write to its group's environments for that image (see `bundles.layout`).
"""

import shlex
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath
from typing import Self

from lightkube.utils.quantity import parse_quantity

from fnplane_agent.bundles.layout import BundlePaths, entries_in_use
from fnplane_agent.bundles.sandbox import (
    CONTAINER_PYTHON_DIR,
    CONTAINER_TOOLS_DIR,
    CONTAINER_TREE,
    CONTAINER_WORKING_DIR,
    Sandbox,
)
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.specs import worker
from fnplane_agent.runtimes.kubernetes.specs.plan import VISIBLE_DEVICES, InstancePlan
from fnplane_contracts.launches import FunctionLaunch
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import as_manifest, env_entries, escape_expansion, extended, restricted_security_context
from fnplane_kube.names import BUNDLE_CACHE_DIR

BUNDLE_INIT_CONTAINER, INSTALL_INIT_CONTAINER = "fnplane-bundle", "fnplane-install"
CACHE_ANNOTATION = "fnplane/bundle-cache"
"""The annotation of a pod that uses its node's cache of bundles. Its value is the cache's directory on the node."""
ENTRIES_ANNOTATION = "fnplane/bundle-entries"
"""The annotation that lists the entries of that cache that the pod needs, with spaces between them."""
UV_CANNOT_RUN_EXIT_CODE = 86

_CACHE, _PYTHON, _TOOLS, _WORKING_DIR = "fnplane-bundle", "fnplane-python", "fnplane-tools", "workdir"
_LOGINS = "fnplane-logins"
"""The volume with the secrets that package indexes need. The installer gets none of the instance's other secrets."""
_MIN_INSTALL_MEMORY = "4Gi"
_INIT = (
    "trap 'signalled=1; kill -TERM $child 2>/dev/null' TERM; \"$@\" & child=$!; "
    'while signalled=; wait $child; code=$?; [ "$signalled" ]; do :; done; exit $code'
)
"""A shell script that runs a command as its child, forwards SIGTERM to it, and exits with its code.

Process 1 ignores a signal for which it has no handler. A plain Python server would therefore hold its GPUs until the
end of its `drainTimeout`.
"""


@dataclass(frozen=True)
class _Storage:
    """The volumes that hold a pod's bundle and environment, and the parts of them that its containers mount."""

    volumes: list[Manifest]
    fetcher_mount: Manifest
    tree_mount: Manifest
    python_mount: Manifest
    tree: PurePosixPath
    """The path at which the instance sees the bundle's files."""

    @classmethod
    def on_node(cls, paths: BundlePaths, cache_dir: str) -> Self:
        """Use the account's directory in the node's cache. No container of the pod can reach another account's."""
        host_path = {"path": str(cache_dir / paths.account), "type": "DirectoryOrCreate"}
        return cls(
            [{"name": _CACHE, "hostPath": host_path}],
            _mount(_CACHE, BUNDLE_CACHE_DIR / paths.account),
            _mount(_CACHE, CONTAINER_TREE, readOnly=True, subPath=str(paths.tree.relative_to(paths.account))),
            _mount(_CACHE, CONTAINER_PYTHON_DIR, subPath=str(paths.python.relative_to(paths.account))),
            CONTAINER_TREE,
        )

    @classmethod
    def in_pod(cls, paths: BundlePaths) -> Self:
        """Use volumes that end with the pod. They are mounted whole, as Kata has no `subPath` for an `emptyDir`."""
        return cls(
            [{"name": name, "emptyDir": {}} for name in (_CACHE, _PYTHON)],
            _mount(_CACHE, PurePosixPath(BUNDLE_CACHE_DIR)),
            _mount(_CACHE, CONTAINER_TREE, readOnly=True),
            _mount(_PYTHON, CONTAINER_PYTHON_DIR),
            CONTAINER_TREE / paths.tree,
        )


def cache_annotations(plan: InstancePlan) -> dict[str, str]:
    if plan.bundle_cache_dir is None:
        return {}
    entries = " ".join(sorted(entries_in_use([plan.launch])))
    return {CACHE_ANNOTATION: plan.bundle_cache_dir, ENTRIES_ANNOTATION: entries}


def with_bundle(spec: Manifest, plan: InstancePlan) -> Manifest:
    """Return a copy of the spec of an instance's pod, in which the instance runs in its bundle, if it has one."""
    if plan.launch.bundle is None:
        return spec
    paths, (main, sidecar) = BundlePaths.of(plan.launch), spec["containers"]
    storage = _Storage.on_node(paths, plan.bundle_cache_dir) if plan.bundle_cache_dir else _Storage.in_pod(paths)
    working_dir, tools = _mount(_WORKING_DIR, CONTAINER_WORKING_DIR), _mount(_TOOLS, CONTAINER_TOOLS_DIR)
    logins = _mount(_LOGINS, contract.SECRETS_DIR)
    variables = {"FNPLANE_BUNDLE_TREE": str(storage.tree), "FNPLANE_BUNDLE_IMAGE": plan.launch.image}
    if plan.bundle_cache_dir:
        variables["FNPLANE_DISK_RESERVE"] = str(plan.settings.pods.bundle_cache.disk_reserve)
    # It runs before the containers that have a `subPath`, for which the kubelet would create directories of its own.
    fetcher = extended(
        worker.container(plan, BUNDLE_INIT_CONTAINER, [storage.fetcher_mount, working_dir, tools, logins]),
        env=env_entries(variables),
    ) | {"args": ["fetch-bundle"]}
    return extended(
        spec,
        initContainers=[fetcher, *([_installer(plan, storage)] if paths.environment else [])],
        volumes=[
            *storage.volumes,
            *({"name": name, "emptyDir": {}} for name in (_WORKING_DIR, _TOOLS)),
            {"name": _LOGINS, "emptyDir": {"medium": "Memory"}},
        ],
    ) | {
        "containers": [
            _running_in_bundle(main, plan, storage),
            extended(sidecar, volumeMounts=[working_dir] if plan.launch.runs_once else []),
        ]
    }


def _running_in_bundle(main: Manifest, plan: InstancePlan, storage: _Storage) -> Manifest:
    launch, sandbox = plan.launch, Sandbox()
    port = launch.port if isinstance(launch, FunctionLaunch) else None
    variables, command = sandbox.variables(launch, port), sandbox.command(launch, port)
    if not launch.uploads:  # Otherwise the pod shares a process namespace, which has an init process.
        command = ["/bin/sh", "-c", _INIT, "sh", *command]
    container = extended(main, volumeMounts=[_mount(_WORKING_DIR, CONTAINER_WORKING_DIR), storage.tree_mount]) | {
        "command": [escape_expansion(word) for word in command],
        "args": [],
        "workingDir": str(CONTAINER_WORKING_DIR),
        "env": [*(entry for entry in main["env"] if entry["name"] not in variables), *env_entries(variables)],
    }
    if BundlePaths.of(launch).environment is None:
        return container
    # The installer's container has just pulled the image, which has proved the account's right to it.
    return extended(container, volumeMounts=[storage.python_mount | {"readOnly": True}]) | {
        "imagePullPolicy": "IfNotPresent"
    }


def _installer(plan: InstancePlan, storage: _Storage) -> Manifest:
    """Return the init container that installs the environment. If that is cached, it exits at once with no output."""
    paths, sandbox = BundlePaths.of(plan.launch), Sandbox()
    assert paths.environment
    script = (
        f"test -e {shlex.quote(str(sandbox.python_dir / paths.environment_key))}/bin/python && exit; "
        f'"$1" --version || exit {UV_CANNOT_RUN_EXIT_CODE}; exec "$@"'
    )
    command = ["/bin/sh", "-c", script, "sh", *sandbox.install_command(plan.launch)]
    return {
        "name": INSTALL_INIT_CONTAINER,
        "image": plan.launch.image,
        "imagePullPolicy": plan.settings.pods.image_pull_policy,
        "command": [escape_expansion(word) for word in command],
        "workingDir": str(CONTAINER_WORKING_DIR),
        "env": env_entries(sandbox.install_variables | {VISIBLE_DEVICES: "void"}),
        "resources": _installer_resources(plan),
        "securityContext": restricted_security_context(),
        "volumeMounts": [
            # An instance gets the same working directory whether or not its environment was cached.
            _mount(_WORKING_DIR, CONTAINER_WORKING_DIR, readOnly=True),
            _mount(_TOOLS, CONTAINER_TOOLS_DIR, readOnly=True),
            storage.tree_mount,
            storage.python_mount,
            *([_mount(_LOGINS, contract.SECRETS_DIR, readOnly=True)] if paths.environment.logins else []),
        ],
    }


def _installer_resources(plan: InstancePlan) -> Manifest:
    """Return the instance's own share of its node without its devices, and with enough memory for large packages.

    The pod therefore requests no more than one without a bundle.
    """
    share = plan.shape.resources
    limits = dict(share)
    if "memory" in share:
        limits["memory"] = max(share["memory"], _MIN_INSTALL_MEMORY, key=lambda amount: parse_quantity(amount) or 0)
    return {"requests": as_manifest(plan.settings.pods.worker_resources.requests) | share, "limits": limits}


def _mount(volume: str, path: PurePath, **fields: object) -> Manifest:
    return {"name": volume, "mountPath": str(path), **fields}
