"""Simulates running Python on a Windows or macOS laptop. Usage: `python laptop.py PLATFORM ARGUMENT...`.

The arguments are those of the `fnplane` command, or `-c` and a program. The program can import only the packages that
pip would install on that platform, and none of fnplane's services.

fnplane's own code sees PLATFORM as `sys.platform`, and cannot use Unix-only modules and calls. Third-party libraries
still see Linux, because each handles other platforms with its own code, which is not under test.
"""

import builtins
import os
import runpy
import signal
import socket
import sys
import tomllib
import warnings
from importlib import metadata
from pathlib import Path
from types import ModuleType

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
UNIX_ATTRIBUTES = {
    os: "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK chown fchmod fchown fdatasync fork geteuid getgid getpgid getuid "
    "killpg mkfifo pread sched_getaffinity setsid statvfs sysconf uname",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm pthread_sigmask",
    socket: "AF_UNIX SO_PEERCRED SO_REUSEPORT",
}
PORTABLE_PACKAGES = {"fnplane", "fnplane_contracts", "fnplane_core"}


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("fnplane")


def installed_on(platform):
    """Return the names of the Python packages that fnplane depends on for `platform`, such as `win32`."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    markers = {"sys_platform": platform, "platform_system": {"win32": "Windows", "darwin": "Darwin"}[platform]}
    names, pending = set(), list(project["dependencies"])
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        if name not in names and (not requirement.marker or requirement.marker.evaluate(markers | {"extra": ""})):
            names.add(name)
            pending += [text for found in metadata.distributions(name=name) for text in found.requires or ()]
    return names


def hide_packages(platform):
    from importlib.machinery import PathFinder

    installed = installed_on(platform)
    allowed = {*PORTABLE_PACKAGES, *sys.stdlib_module_names}
    for name in installed:
        for found in metadata.distributions(name=name):
            allowed |= {line.partition("/")[0].partition(".")[0] for line in found.read_text("RECORD").splitlines()}

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            is_allowed = name.partition(".")[0] in allowed or name.startswith("_sysconfigdata")
            return super().find_spec(name, path, target) if is_allowed else None

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def hide_unix(platform):
    class Module(ModuleType):
        def __getattribute__(self, name):
            if self is sys and name == "platform" and is_ours(get_frame(1)):
                return platform
            if name in hidden.get(self, ()) and is_ours(get_frame(1)):
                raise AttributeError(f"{name} is not available on every system")
            return super().__getattribute__(name)

    def guarded_import(name, *arguments, **options):
        if name in UNIX_MODULES and is_ours(get_frame(1)):
            raise ModuleNotFoundError(f"No module named {name!r}")
        return real_import(name, *arguments, **options)

    def refuse_unix_paths(event, arguments):
        is_path = event == "open" and isinstance(arguments[0], str | Path)
        if is_path and is_ours(get_frame(1)) and (Path(arguments[0]).is_dir() or str(arguments[0]).startswith("/proc")):
            raise SystemExit(f"{arguments[0]} cannot be opened on every system")

    get_frame, real_import = sys._getframe, builtins.__import__
    hidden = {module: set(names.split()) for module, names in UNIX_ATTRIBUTES.items()}
    for module in (sys, *hidden):
        module.__class__ = Module
    builtins.__import__ = guarded_import
    sys.addaudithook(refuse_unix_paths)
    warnings.filterwarnings("error", category=EncodingWarning, module="fnplane")  # Needs -X warn_default_encoding.


if __name__ == "__main__":
    platform = sys.argv.pop(1)
    hide_packages(platform)
    hide_unix(platform)
    if sys.argv[1] == "-c":
        exec(sys.argv[2], {"__name__": "fnplane_user"})
    else:
        runpy.run_module("fnplane", run_name="__main__")
