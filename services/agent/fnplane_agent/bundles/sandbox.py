"""The commands and variables with which an instance installs its bundle's environment, and then runs.

They are the same on every runtime. Only the paths differ.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

from fnplane_agent.bundles.layout import INTERPRETERS_DIR, WORK_DIR, BundlePaths
from fnplane_contracts.bundles import LOCK_FILE
from fnplane_contracts.launches import FunctionLaunch, Launch
from fnplane_contracts.workloads import split_command

INSTALLER = Path(__file__).with_name("installer.py")

CONTAINER_WORKING_DIR = PurePosixPath("/app")
CONTAINER_TREE = PurePosixPath("/var/fnplane/bundle")
"""Where a container sees the bundle's cached files, read-only. The links in its working directory point there."""
CONTAINER_PYTHON_DIR = PurePosixPath("/var/fnplane/python")
"""Where a container sees its group's environments for its image. Only the installer may write there."""
CONTAINER_TOOLS_DIR = PurePosixPath("/var/fnplane/tools")
"""Where the installer's container finds `uv` and `installer.py`."""

_CONTAINER_SECRETS_FILE = PurePosixPath("/var/secrets/secrets.json")
_PORT_IN_ARGS = re.compile(r"\$PORT\b|\$\{PORT\}")
_HOST_IN_ARGS = re.compile(r"\$HOST\b|\$\{HOST\}")
_ALL_ADDRESSES = re.compile(r"(?<![\w.])0\.0\.0\.0(?![\w./])")
_ACTIVATE = 'PATH="$VIRTUAL_ENV/bin:$PATH"; export PATH; exec "$@"'


def command_with_port(launch: Launch, port: int | None) -> list[str]:
    """Return the words of an instance's command, with `$PORT` replaced if the instance has a port."""
    return [word if port is None else _PORT_IN_ARGS.sub(str(port), word) for word in split_command(launch.args)]


@dataclass(frozen=True)
class Sandbox:
    """The paths that an instance and its installer see. The defaults are those of a container."""

    python_dir: PurePath = CONTAINER_PYTHON_DIR
    uv: PurePath = CONTAINER_TOOLS_DIR / "uv"
    installer: PurePath = CONTAINER_TOOLS_DIR / INSTALLER.name
    secrets_file: PurePath = _CONTAINER_SECRETS_FILE
    is_container: bool = True

    def install_command(self, launch: Launch) -> list[str]:
        """Return the command that installs a launch's environment, unless it exists. Run it in the working directory.

        uv finds or downloads the Python version, and runs the installer script with it.
        """
        paths = BundlePaths.of(launch)
        assert paths.environment
        job = {
            "uv": str(self.uv),
            "destination": str(self.python_dir / paths.environment_key),
            "work": str(self.python_dir / WORK_DIR),
            "lock": LOCK_FILE if paths.environment.lock else None,
            "has_local_packages": paths.environment.has_local_packages,
            "sees_image_packages": self.is_container,
            "logins": [[login.host, login.username, login.password] for login in paths.environment.logins],
            "secrets_file": str(self.secrets_file),
        }
        run = [str(self.uv), "run", "--no-project", f"--python={paths.environment.python}"]
        return [*run, "python", "-I", str(self.installer), json.dumps(job)]

    @property
    def install_variables(self) -> dict[str, str]:
        """The installer's variables. It gets none of the function's, because other functions share its result."""
        return {
            "UV_CACHE_DIR": str(self.python_dir / WORK_DIR / "uv"),
            "UV_PYTHON_INSTALL_DIR": str(self.python_dir / INTERPRETERS_DIR),
            "UV_PYTHON_PREFERENCE": "system",
            "UV_LINK_MODE": "hardlink",
            "UV_SYSTEM_CERTS": "1",
            "UV_NO_CONFIG": "1",
            "UV_NO_PROGRESS": "1",
            "UV_PREVIEW_FEATURES": "pylock",
            "NO_COLOR": "1",
        }

    def command(self, launch: Launch, port: int | None) -> list[str]:
        """Return the whole command of an instance, which replaces its image's entry point.

        With an environment, a shell first puts it on the `PATH`, because only the container knows its image's `PATH`.
        """
        command = command_with_port(launch, port)
        if host := self._host(launch):
            # A process that listened on every address could be called from the network, with no credential.
            for pattern in (_HOST_IN_ARGS, *([] if self.is_container else [_ALL_ADDRESSES])):
                command = [host.join(pattern.split(word)) for word in command]
        return ["/bin/sh", "-c", _ACTIVATE, "sh", *command] if BundlePaths.of(launch).environment else command

    def variables(self, launch: Launch, port: int | None) -> dict[str, str]:
        """Return the variables to set on top of the function's own. `port` is None for a task in a container."""
        paths, variables = BundlePaths.of(launch), {}
        if port is not None:
            variables["PORT"] = str(port)
        if (host := self._host(launch)) and "HOST" not in launch.environment:
            variables["HOST"] = host
        if paths.environment:
            variables["VIRTUAL_ENV"] = str(self.python_dir / paths.environment_key)
        return variables

    def _host(self, launch: Launch) -> str | None:
        """Return the address on which a function should listen, or None for a task."""
        if not isinstance(launch, FunctionLaunch):
            return None
        return launch.environment.get("HOST", "0.0.0.0" if self.is_container else "127.0.0.1")
