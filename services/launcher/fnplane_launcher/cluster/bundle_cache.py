"""Starts `fnplane fetch-bundle` and `fnplane evict-bundles`, which the agent runs in pods."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from uv import find_uv_bin

from fnplane_agent.bundles.cache import BundleCache, CachedBundle
from fnplane_agent.bundles.download import NoRoom
from fnplane_agent.bundles.install_log import INSTALL_FAILED
from fnplane_agent.bundles.layout import BundlePaths
from fnplane_agent.bundles.sandbox import CONTAINER_TREE, CONTAINER_WORKING_DIR, INSTALLER, Sandbox
from fnplane_agent.bundles.working_dir import populate
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SECRETS_FILE, SecretSource, write_secret_files
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SECRETS_DIR
from fnplane_contracts.agents import Assignment
from fnplane_contracts.base import Duration
from fnplane_contracts.errors import DomainError
from fnplane_core.loops import retry_while_unavailable
from fnplane_core.settings import Settings, load
from fnplane_kube.names import BUNDLE_CACHE_DIR, BUNDLE_CACHE_EMPTY
from fnplane_launcher.cluster.fetching import FetchSettings, RecordEvent, run_download

T = TypeVar("T")

_CACHE = BundleCache(Path(BUNDLE_CACHE_DIR))
_SEE_OPTIONS = "See the cluster's agentConfig.workload.bundleCache."
_MIN_OUTAGE = timedelta(minutes=5)
# By default, the kubelet evicts pods when less than 15% of the disk is free. It cannot reclaim this cache instead.
_LOW_DISK_FRACTION, _LOW_DISK_IDLE_TIMEOUT = 0.2, timedelta(minutes=10)


class FetchBundleSettings(FetchSettings):
    """The settings of `fnplane fetch-bundle`, which runs in a pod's init container. The agent sets them."""

    bundle_tree: PurePosixPath
    """The path at which the instance's container sees the bundle's cached files."""
    bundle_image: str
    """The image that the pod runs. Unlike the one in the instance's launch, it may have been pinned to a digest."""
    disk_reserve: float = 0
    """The fraction of the disk that the download must leave free."""


class EvictBundlesSettings(Settings):
    """The settings of `fnplane evict-bundles`. The agent runs that command in a pod, and sets them."""

    in_use: frozenset[str]
    """The cache entries that the node's instances are using, which must be kept."""
    listed_at: datetime
    """When `in_use` was collected."""
    idle_timeout: Duration
    """How long before `listed_at` an entry must have been last used to be removed."""


async def fetch() -> None:
    """Download an instance's bundle, fill its working directory, and provide the tools that its installer needs."""
    await run_download("bundle", FetchBundleSettings, _download)


async def _download(
    settings: FetchBundleSettings, assignment: Assignment, secrets: SecretSource, record_event: RecordEvent
) -> None:
    async def read(chunk: str | None) -> bytes:
        request = partial(secrets.icms.read_bundle, secrets.cluster_id, assignment.instance_id, chunk)
        return await _through_outages(assignment, request)

    launch = assignment.launch.changed(image=settings.bundle_image)
    try:
        if settings.bundle_tree == CONTAINER_TREE:  # Otherwise the instance's own path leads through this directory.
            (_CACHE.root / BundlePaths.of(launch).account).chmod(0o700)  # This keeps the node's other users out.
        bundle = await replace(_CACHE, disk_reserve=settings.disk_reserve).fetch(launch, read, record_event)
    except OSError as error:  # SELinux, for one, can forbid writing to the node's directory.
        raise StartFailed(f"The function's bundle cannot be stored: {error.strerror}. {_SEE_OPTIONS}") from error
    except StartFailed as error:
        if isinstance(error, NoRoom) or isinstance(error.__cause__, OSError):
            raise StartFailed(f"{error} {_SEE_OPTIONS}") from error
        raise
    try:
        await populate(Path(CONTAINER_WORKING_DIR), bundle, settings.bundle_tree)
        if environment := bundle.paths.environment:
            _provide_tools(bundle)
            if names := {name for login in environment.logins for name in login.secret_names}:
                await _provide_secrets(names, bundle, assignment, secrets)
    except OSError as error:
        raise StartFailed(f"The function's working directory cannot be created: {error.strerror}.") from error


async def _through_outages(assignment: Assignment, request: Callable[[], Awaitable[T]]) -> T:
    """Send a request to the control plane until it is answered. Raise `StartFailed` if that takes very long."""
    seconds = max(assignment.launch.startup_timeout, _MIN_OUTAGE).total_seconds()
    try:
        async with asyncio.timeout(seconds):
            answer = await retry_while_unavailable("Fetching the bundle", request)
    except TimeoutError:
        raise StartFailed(
            f"The function's bundle cannot be fetched, as the pod could not reach the control plane for {seconds:.0f} "
            "seconds. Check the cluster's network policies and DNS."
        ) from None
    assert answer is not None
    return answer


def _provide_tools(bundle: CachedBundle) -> None:
    bundle.python_dir.chmod(0o777)  # The installer runs as the image's user, whoever that is.
    for source, destination in ((find_uv_bin(), Sandbox().uv), (INSTALLER, Sandbox().installer)):
        Path(shutil.copyfile(source, Path(destination))).chmod(0o555)


async def _provide_secrets(names: set[str], bundle: CachedBundle, assignment: Assignment, source: SecretSource) -> None:
    """Write the secrets with these names, which package indexes need, for the installer."""
    try:
        secrets = (await _through_outages(assignment, partial(source.fetch, assignment))).get(SECRETS_FILE, {})
    except DomainError as error:
        raise StartFailed(f"The function's secrets cannot be fetched. {error}") from error
    if bundle.needs_install and (missing := names - secrets.keys()):
        raise StartFailed(f"{INSTALL_FAILED} A package index needs the secret {min(missing)}, which is not set.")
    needed = {name: value for name, value in secrets.items() if name in names}
    write_secret_files(SECRETS_DIR, {SECRETS_FILE: needed}, mode=0o444)


async def evict() -> None:
    """Remove unused entries from a node's cache, sooner if its disk is nearly full, and report if it is now empty."""
    settings, disk = load(EvictBundlesSettings), shutil.disk_usage(_CACHE.root)
    idle_timeout = settings.idle_timeout
    if disk.free < disk.total * _LOW_DISK_FRACTION:
        idle_timeout = min(idle_timeout, _LOW_DISK_IDLE_TIMEOUT)
    await _CACHE.evict(settings.in_use, settings.listed_at - idle_timeout)
    if not any(any(_CACHE.root.glob(f"*/{name}/*")) for name in ("used", "files", "parts", "trash")):
        Path("/dev/termination-log").write_text(BUNDLE_CACHE_EMPTY, encoding="utf-8")
