"""Runs a bundle in a container: mounts it over the base image, and installs its environment in another container."""

import asyncio
import os
import shutil
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from fnplane_agent.artifacts.files import run_in_thread
from fnplane_agent.bundles import installer, sandbox
from fnplane_agent.bundles.cache import CachedBundle
from fnplane_agent.bundles.install_log import INSTALL_FAILED, InstallLog
from fnplane_agent.bundles.sandbox import Sandbox
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SECRETS_FILE
from fnplane_agent.runtimes.base import StartRequest
from fnplane_agent.runtimes.docker.container import ContainerDir, ContainerRecord, DockerContainer
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineInfo
from fnplane_agent.runtimes.docker.garbage_collector import GarbageCollector
from fnplane_agent.runtimes.docker.spec import BindMount, ContainerSpec, Relabel
from fnplane_contracts.launches import FunctionLaunch, Launch
from fnplane_core.clock import utc_now
from fnplane_core.loops import task_group

_SANDBOX = Sandbox()
_TIMEOUT_SECONDS = installer.TIMEOUT_SECONDS + 600  # The account's code can get around the installer's own limit.

# A shell runs the installer, and exits with codes of its own. Any other code means that the shell did not run.
_UV_CANNOT_RUN, _INSTALLER_FAILED, _FIRST_SIGNAL_CODE = 90, 91, 129
_CHECK_AND_RUN = f'"$1" --version >/dev/null || exit {_UV_CANNOT_RUN}; "$@" || exit {_INSTALLER_FAILED}'


def with_bundle(spec: ContainerSpec, launch: Launch, bundle: CachedBundle, directory: ContainerDir) -> ContainerSpec:
    """Return an instance's container, changed to run the bundle's command in the bundle's working directory."""
    port = launch.port if isinstance(launch, FunctionLaunch) else None
    return replace(
        spec,
        entrypoint=_SANDBOX.command(launch, port),
        args=[],
        working_dir=str(sandbox.CONTAINER_WORKING_DIR),
        environment={**spec.environment, **_SANDBOX.variables(launch, port)},
        mounts=_bundle_mounts(bundle, directory, for_installer=False) + spec.mounts,
    )


def _bundle_mounts(bundle: CachedBundle, directory: ContainerDir, *, for_installer: bool) -> list[BindMount]:
    mounts = [
        BindMount(directory.working_dir, str(sandbox.CONTAINER_WORKING_DIR), not for_installer, Relabel.PRIVATE),
        BindMount(bundle.tree, str(sandbox.CONTAINER_TREE), writable=False, relabel=Relabel.SHARED),
    ]
    if bundle.paths.environment:
        mounts.append(BindMount(bundle.python_dir, str(sandbox.CONTAINER_PYTHON_DIR), for_installer, Relabel.SHARED))
    return mounts


@dataclass(frozen=True)
class EnvironmentInstaller:
    """Installs Python environments, each in a container that has the instance's image, network and limits.

    That container gets no GPU, no volume, none of the function's variables, and only the secrets that package indexes
    need. It has no record on disk, so a restarted agent removes it, and starts the install again.
    """

    engine: ContainerEngine
    garbage_collector: GarbageCollector

    async def install(
        self, request: StartRequest, bundle: CachedBundle, spec: ContainerSpec, instance: ContainerDir, info: EngineInfo
    ) -> None:
        """Install the environment for the instance that `spec` describes. Raises `StartFailed`."""
        launch = request.assignment.launch
        directory = ContainerDir(instance.path.with_name(f"{instance.name}-install"))
        log = InstallLog(instance.secrets.masker, request.record_event)
        self.garbage_collector.retain(directory, launch.tenant)
        try:
            mounts = await run_in_thread(_create_directory, directory, request, bundle)
            installer_spec = replace(
                spec,
                name=directory.name,
                entrypoint=["/bin/sh", "-c", _CHECK_AND_RUN, "sh", *_SANDBOX.install_command(launch)],
                # The files must belong to the agent, which evicts them. A rootless engine maps root to its own user.
                user="0:0" if await self.engine.is_rootless() else f"{os.geteuid()}:{os.getegid()}",
                # The image may not know that user, and some builds ask for a name.
                environment=_SANDBOX.install_variables | {"USER": "installer"},
                ports=(),
                mounts=_bundle_mounts(bundle, instance, for_installer=True) + mounts,
                gpus=[],
                podman_log=directory.podman_log,
            )
            await self.engine.run(installer_spec, info)
            record = ContainerRecord(assignment=request.assignment, devices=[], started_at=utc_now())
            await _follow(DockerContainer(self.engine, directory, record, self.garbage_collector.discard), log)
            state = (await self.engine.inspect(directory.name))["State"]
        finally:
            self.garbage_collector.discard(directory)
        try:
            log.finish(state["ExitCode"])
        except StartFailed as error:
            if cause := _cause(state["ExitCode"], spec, launch, ran_out_of_memory=state["OOMKilled"]):
                raise StartFailed(f"{error} {cause}", log=error.log) from None
            raise


def _create_directory(directory: ContainerDir, request: StartRequest, bundle: CachedBundle) -> list[BindMount]:
    """Create the installer's directory with its programs and secrets, and return their bind mounts.

    The programs are copied, because the engine may not see the agent's own files, as when the agent is in a container.
    """
    from uv import find_uv_bin

    secrets_mount = directory.create_with_secrets()
    (tools := directory.path / "tools").mkdir()
    for source, name in ((Path(find_uv_bin()), _SANDBOX.uv.name), (sandbox.INSTALLER, _SANDBOX.installer.name)):
        shutil.copyfile(source, tools / name).chmod(0o755)
    mounts = [BindMount(tools, str(sandbox.CONTAINER_TOOLS_DIR), writable=False, relabel=Relabel.PRIVATE)]
    assert bundle.paths.environment
    if names := {name for login in bundle.paths.environment.logins for name in login.secret_names}:
        secrets = request.secrets.get(SECRETS_FILE, {})
        if missing := names - secrets.keys():
            raise StartFailed(f"{INSTALL_FAILED} A package index needs the secret {min(missing)}, which is not set.")
        directory.secrets.write({SECRETS_FILE: {name: secrets[name] for name in names}})
        mounts.append(secrets_mount)
    return mounts


async def _follow(container: DockerContainer, log: InstallLog) -> None:
    """Pass the installer's output to `log`, until its container has exited."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), task_group() as group:
            group.create_task(container.wait())
            async with aclosing(container.follow_log("")) as lines:
                async for line in lines:
                    log.add(f"{line.text}\n".encode())
    except TimeoutError:
        raise StartFailed(f"{INSTALL_FAILED} The install did not finish within {_TIMEOUT_SECONDS} seconds.") from None


def _cause(exit_code: int, spec: ContainerSpec, launch: Launch, *, ran_out_of_memory: bool) -> str | None:
    """Return why the installer's container failed, or None if the installer's own output says so."""
    if ran_out_of_memory:
        return f"The install ran out of memory, of which it may use {spec.limits.memory >> 20} MiB."
    if exit_code == _INSTALLER_FAILED:
        return None
    if exit_code >= _FIRST_SIGNAL_CODE:
        return f"The installer's container was killed, with exit code {exit_code}."
    if exit_code == _UV_CANNOT_RUN:
        return (
            f"The image {launch.image} cannot run uv, which installs the packages. Use a base image for the host's "
            "architecture that has glibc, such as Debian or Ubuntu, and not musl, as Alpine does."
        )
    return f"The image {launch.image} has no /bin/sh that can run on the host. Use a base image with a shell."
