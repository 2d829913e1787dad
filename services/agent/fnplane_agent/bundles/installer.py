"""The installer: a script that installs a bundle's Python environment, inside the instance's sandbox.

It runs as a standalone file, on the Python that the environment will use. So it needs only the standard library, and
must work on Python 3.9. Its one argument is the JSON that `Sandbox.install_command` writes.

The environment is built under a temporary name, and renamed when it is complete and on disk. An instance therefore
never sees half of one, and installers that run at once need no lock.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 2 * 3600


def write_netrc(path: Path, logins: list[list[str]], secrets_file: Path) -> None:
    """Write the credentials for private indexes, with each `${NAME}` replaced by the value of that secret."""
    secrets = json.loads(secrets_file.read_bytes()) if any("${" in "".join(login) for login in logins) else {}

    def word(template: str) -> str:
        text = re.sub(r"\$\{(\w+)\}", lambda name: str(secrets[name[1]]).strip(), template)
        return text if re.fullmatch(r'[^\s"\\#]+', text) else '"{}"'.format(re.sub(r'(["\\])', r"\\\1", text))

    lines = [f"machine {host} login {word(user)} password {word(password)}\n" for host, user, password in logins]
    path.write_text("".join(lines), encoding="utf-8")


def copy_for_build(source: str, destination: str) -> None:
    """Copy a file so that it is newer than any in a `build` directory, whose stale copies setuptools would keep."""
    (shutil.copy2 if "build" in Path(source).parts else shutil.copy)(source, destination)


def install_packages(job: dict[str, Any], environment: Path) -> None:
    with tempfile.TemporaryDirectory() as home:
        write_netrc(Path(home, ".netrc"), job["logins"], Path(job["secrets_file"]))
        source, options = Path(), []
        if job["has_local_packages"]:
            # A build writes next to its source, which the instance must get unchanged.
            source, options = Path(home, "source"), ["--refresh"]
            shutil.copytree(".", source, symlinks=True, copy_function=copy_for_build)
        sync = ["pip", "sync", f"--python={environment}", "--allow-empty-requirements", "--compile-bytecode"]
        variables = {**os.environ, "HOME": home, "NETRC": str(Path(home, ".netrc"))}
        command = [job["uv"], *sync, *options, job["lock"]]
        subprocess.run(command, cwd=source, env=variables, check=True, timeout=TIMEOUT_SECONDS)


def expose_image_packages(environment: Path) -> None:
    """Let the environment import the packages that the image has, such as PyTorch, after its own."""
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages() if Path(path).is_dir()]
    for packages in environment.glob("lib/python*/site-packages"):
        (packages / "zz_image_packages.pth").write_text("".join(lines), encoding="utf-8")


def sync_to_disk(directory: Path) -> None:
    for parent, _, names in os.walk(directory):
        for path in (*(Path(parent, name) for name in names), Path(parent)):
            if not path.is_symlink():
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def install(job: dict[str, Any]) -> None:
    destination, work = Path(job["destination"]), Path(job["work"])
    if (destination / "bin" / "python").exists():
        return
    os.umask(0o022)
    work.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        if os.path.lexists(destination) and not (destination / "bin" / "python").exists():
            destination.rename(Path(scratch, "broken"))  # Its interpreter has been removed from the host.
        environment = Path(scratch, "environment")
        create = ["venv", "--quiet", "--no-project", "--relocatable", f"--python={sys.executable}", str(environment)]
        subprocess.run([job["uv"], *create], check=True)
        if job["lock"]:
            install_packages(job, environment)
        if job["sees_image_packages"]:
            expose_image_packages(environment)
        sync_to_disk(environment)
        try:
            environment.rename(destination)
        except OSError:
            if not destination.exists():  # Otherwise another instance's installer has finished first.
                raise


def main() -> int | str:
    try:
        install(json.loads(sys.argv[1]))
    except subprocess.CalledProcessError as error:
        return f"uv was killed by signal {-error.returncode}." if error.returncode < 0 else error.returncode
    except subprocess.TimeoutExpired:
        return f"The install did not finish within {TIMEOUT_SECONDS} seconds."
    except OSError as error:
        return str(error)
    return 0


if __name__ == "__main__":
    sys.exit(main())
