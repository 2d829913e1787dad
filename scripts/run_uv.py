"""Runs a `uv pip` command in the current virtual environment, after installing the pinned uv with pip.

pip and uv do not read each other's configuration. So this script reads the package index, certificate and proxy
settings of both tools, and gives the combined settings to each. If both tools have a value for a setting, uv's value
wins. CA certificates are the exception: both tools' certificates are trusted.

The script runs before any package is installed, so it imports only the standard library.
"""

import ast
import os
import re
import ssl
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

if sys.version_info < (3, 11):  # noqa: UP036 (This script is the first thing that the user's Python runs.)
    sys.exit("fnplane needs Python 3.11 or later. Remove .venv, and name a newer Python: make up PYTHON=python3.11")

import tomllib

ROOT = Path(__file__).absolute().parents[1]
Settings = dict[str, str]
"""Installer settings, keyed by their names in pip's configuration, such as `index-url`.

A setting with several values holds them in one string, separated by white space.
"""

_UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "trusted-host": "UV_INSECURE_HOST",
}
"""Maps the name of a pip setting to the environment variable that gives uv the same setting.

Only the settings whose values need no conversion are listed.
"""


def pip_settings() -> Settings:
    """Return the settings with which `pip install` would run, from pip's files and variables."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], env=_pip_environment())
    entries = re.findall(r"^([^.\s]+)\.([\w-]+)=(.*)$", listing.decode(), re.MULTILINE)
    settings = {
        name.removeprefix("default-"): ast.literal_eval(value)
        for wanted in ("global", "install", ":env:")
        for section, name, value in entries
        if section == wanted and value != "''"
    }
    if not _is_true(settings.get("no-index")):
        settings.pop("no-index", None)
    if bundle := settings.get("cert") or os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE"):
        settings["cert"] = bundle
    return settings


def _pip_environment() -> dict[str, str]:
    """Return the environment in which to run `pip config list`.

    It turns off the `PIP_` variables that would silence the command's output or limit it to one configuration file.
    """
    return os.environ | dict.fromkeys(("PIP_QUIET", "PIP_USER", "PIP_GLOBAL", "PIP_SITE"), "0")


def uv_file_options() -> dict[str, Any]:
    """Return the merged options from uv's configuration files.

    The checkout's file takes precedence over the user's, which takes precedence over the system's. An option that is a
    list gets the items from all the files, in that order. If `UV_CONFIG_FILE` is set, only that file is read.
    """
    if file := os.getenv("UV_CONFIG_FILE"):
        files = [Path(file)]
    elif _is_true(os.getenv("UV_NO_CONFIG")):
        files = []
    else:
        system_dirs = [*(os.getenv("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
        user_dir = Path(os.getenv("XDG_CONFIG_HOME") or Path.home() / ".config")
        files = [
            *[path for name in system_dirs if (path := Path(name, "uv", "uv.toml")).is_file()][:1],
            user_dir / "uv" / "uv.toml",
            *[path for directory in (ROOT, *ROOT.parents) if (path := directory / "uv.toml").is_file()][:1],
        ]
    options: dict[str, Any] = {}
    for path in filter(Path.is_file, files):
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            sys.exit(f"{path} cannot be read: {error}")
        for name, value in (document | document.get("pip", {})).items():
            options[name] = value + options.get(name, []) if isinstance(value, list) else value
    return options


def uv_settings(options: dict[str, Any]) -> Settings:
    """Return the settings that the user has configured for uv, under pip's names for them.

    They come from uv's environment variables and from `options`, the contents of uv's configuration files.
    """
    getenv = os.environ.get
    indexes = [index for index in options.get("index", []) if not index.get("explicit")]
    default_indexes = [
        *map(_index_in_variable, (getenv("UV_DEFAULT_INDEX") or getenv("UV_INDEX_URL", "")).split()),
        *(_index_url(index["url"], index.get("name")) for index in indexes if index.get("default")),
        options.get("index-url", ""),
    ]
    extra_indexes = [
        *map(_index_in_variable, f"{getenv('UV_INDEX', '')} {getenv('UV_EXTRA_INDEX_URL', '')}".split()),
        *(_index_url(index["url"], index.get("name")) for index in indexes if not index.get("default")),
        *options.get("extra-index-url", []),
    ]
    uses_system_cas = any(
        options.get(name) or _is_true(getenv(f"UV_{name.upper().replace('-', '_')}"))
        for name in ("system-certs", "native-tls")
    )
    settings = {
        "index-url": default_indexes[0],
        "extra-index-url": " ".join(extra_indexes),
        "find-links": " ".join([*getenv("UV_FIND_LINKS", "").split(","), *options.get("find-links", [])]),
        "no-index": "true" if options.get("no-index") else "",
        "trusted-host": " ".join(
            host.rpartition("://")[2].rstrip("/")
            for host in (*getenv("UV_INSECURE_HOST", "").split(), *options.get("allow-insecure-host", []))
        ),
        "cert": getenv("SSL_CERT_FILE") or (uses_system_cas and ssl.get_default_verify_paths().cafile) or "",
        "client-cert": getenv("SSL_CLIENT_CERT", ""),
        "proxy": options.get("https-proxy") or options.get("http-proxy", ""),
        "timeout": getenv("UV_HTTP_TIMEOUT", ""),
    }
    return {name: value.strip() for name, value in settings.items() if value.strip()}


def _index_in_variable(text: str) -> str:
    """Return a package index's URL, given its entry in an environment variable: `URL` or `NAME=URL`."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    return _index_url(named[2], named[1]) if named else text


def _index_url(url: str, name: str | None) -> str:
    """Return a package index's URL, with a user name and password added if the user has set them.

    They are read from `UV_INDEX_<NAME>_USERNAME` and `UV_INDEX_<NAME>_PASSWORD`.
    """
    prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', (name or '').upper())}"
    credentials = ":".join(quote(os.getenv(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return url if credentials == ":" or urlsplit(url).username else url.replace("://", f"://{credentials}@", 1)


def _is_true(text: str | None) -> bool:
    return (text or "").lower() in ("1", "true", "t", "yes", "y", "on")


def write_ca_bundle(sources: list[str], bundle: Path) -> None:
    """Write the certificates of several files or directories to one file."""
    paths = [Path(source).expanduser() for source in sources]
    files = [file for path in paths for file in (filter(Path.is_file, path.iterdir()) if path.is_dir() else [path])]
    try:
        bundle.write_bytes(b"\n".join(file.read_bytes() for file in files))
    except OSError as error:
        sys.exit(f"The CA file {error.filename} cannot be read: {error.strerror}.")


def fetch_uv(overrides: Settings) -> None:
    """Use pip to install the version of uv that the lock file pins, unless it is already installed.

    The settings in `overrides` take precedence over pip's own configuration.
    """
    (pin,) = re.findall(r"^uv==([^\s;]+)", (ROOT / "requirements.txt").read_text(encoding="utf-8"), re.MULTILINE)
    if pin not in (installed.version for installed in metadata.distributions(name="uv")):
        variables = {f"PIP_{name.upper().replace('-', '_')}": value for name, value in overrides.items()}
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", f"uv=={pin}"]
        if status := subprocess.call(command, env=os.environ | variables):
            sys.exit(status)


def run_uv(arguments: list[str], inherited: Settings, options: dict[str, Any]) -> int:
    """Run uv, passing it the settings in `inherited`, and return its exit status.

    `inherited` holds the settings that uv should take over from pip's configuration. Index and proxy URLs are passed in
    environment variables rather than as arguments. The URLs may hold a password, and any user on the machine can read a
    process's arguments.
    """
    variables = {
        uv_name: " ".join(inherited[name].split()) for name, uv_name in _UV_VARIABLES.items() if name in inherited
    }
    if "timeout" in inherited:
        variables["UV_HTTP_TIMEOUT"] = str(max(1, round(float(inherited["timeout"]))))
    if "client-cert" in inherited:
        variables["SSL_CLIENT_CERT"] = str(Path(inherited["client-cert"]).expanduser())
    if "extra-index-url" in inherited and not (os.getenv("UV_INDEX_STRATEGY") or "index-strategy" in options):
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # Look for a pinned version in every index, like pip.
    # pip skips a directory that does not exist, and uv would fail on it.
    links = [link if "://" in link else Path(link).expanduser() for link in inherited.get("find-links", "").split()]
    if links := [link for link in links if isinstance(link, str) or link.exists()]:
        variables["UV_FIND_LINKS"] = ",".join(map(str, links))
    if proxy := inherited.get("proxy"):
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), proxy)
    if "cert" in inherited:
        variables["SSL_CERT_FILE"] = inherited["cert"]
    elif not (
        options.keys() & {"system-certs", "native-tls"} or os.environ.keys() & {"UV_SYSTEM_CERTS", "UV_NATIVE_TLS"}
    ):
        variables["UV_SYSTEM_CERTS"] = "true"  # pip trusts the system's CAs, and uv by default only its own list.
    command = [str(Path(sys.executable).with_name("uv")), *arguments, "--python", sys.executable]
    return subprocess.call(command + ["--no-index"] * ("no-index" in inherited), env=os.environ | variables)


def main(arguments: list[str]) -> int:
    options = uv_file_options()
    from_pip, from_uv = pip_settings(), uv_settings(options)
    if from_uv.keys() & {"index-url", "extra-index-url"} and "no-index" in from_pip:
        del from_pip["no-index"]  # An index that the user gave to uv overrides it.
        from_uv.setdefault("no-index", "false")
    inherited = {name: value for name, value in from_pip.items() if name not in from_uv}
    with tempfile.TemporaryDirectory() as directory:
        # SSL_CERT_FILE is often set for the whole system, so it adds to pip's CAs instead of replacing them.
        if sources := [settings["cert"] for settings in (from_pip, from_uv) if "cert" in settings]:
            write_ca_bundle(sources, bundle := Path(directory, "ca.pem"))
            from_uv["cert"] = inherited["cert"] = str(bundle)
        fetch_uv(from_uv)
        return run_uv(arguments, inherited, options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
