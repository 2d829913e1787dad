"""Prepares a bundle to run as a process: creates its working directory, and installs its environment on the host."""

import asyncio
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

from fnplane_agent.bundles.cache import CachedBundle
from fnplane_agent.bundles.install_log import InstallLog
from fnplane_agent.bundles.sandbox import INSTALLER, Sandbox
from fnplane_agent.bundles.working_dir import populate
from fnplane_agent.instances.secrets import SECRETS_FILE
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.runtimes.base import StartRequest

WORKING_DIR = "app"

_INSTALLER_INHERITS = re.compile(r"HOME|LANG|LC_\w+|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)|UV_PYTHON_\w+")


def host_sandbox(bundle: CachedBundle, instance_dir: Path) -> Sandbox:
    from uv import find_uv_bin

    return Sandbox(bundle.python_dir, Path(find_uv_bin()), INSTALLER, instance_dir / SECRETS_FILE, is_container=False)


async def prepare_bundle(request: StartRequest, bundle: CachedBundle, instance_dir: Path, masker: SecretMasker) -> None:
    """Create the instance's working directory, and install its environment unless the host has it."""
    (working_dir := instance_dir / WORKING_DIR).mkdir()
    await populate(working_dir, bundle, bundle.tree)
    if not bundle.paths.environment or (bundle.python_dir / bundle.paths.environment_key / "bin" / "python").exists():
        return
    sandbox, log = host_sandbox(bundle, instance_dir), InstallLog(masker, request.record_event)
    inherited = {name: value for name, value in os.environ.items() if _INSTALLER_INHERITS.fullmatch(name)}
    # The agent's own interpreter is the default for processes, and it need not be on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).resolve().parent), os.environ.get("PATH", os.defpath)])
    # The installer writes an index's credential to a temporary file, which must go with the instance if it is killed.
    (scratch := instance_dir / "install").mkdir(mode=0o700)
    installer = await asyncio.create_subprocess_exec(
        *sandbox.install_command(request.assignment.launch),
        cwd=working_dir,
        env=inherited | sandbox.install_variables | {"PATH": path, "TMPDIR": str(scratch)},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    assert installer.stdout
    try:
        while output := await installer.stdout.read(2**16):
            log.add(output)
        log.finish(await installer.wait())
    finally:
        if installer.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(installer.pid, signal.SIGKILL)
            await installer.wait()
