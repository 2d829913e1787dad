"""Decides which control plane and credential the client uses.

Arguments take precedence over `FNPLANE_` environment variables. Those take precedence over the context (the address and
credential) that `fnplane login` saved. A saved credential is only ever sent to the server that it was saved for.
"""

import os
from pathlib import Path

import httpx2 as httpx
from msgspec.structs import replace

from fnplane.client import contexts, local
from fnplane.client.contexts import LOCAL, Context
from fnplane.client.errors import Conflict, Invalid, Unreachable
from fnplane_contracts import local_paths
from fnplane_contracts.hosts import is_exposed

_DEFAULT_SERVER = "http://localhost:8080"


def resolve_context(
    server: str | None = None,
    token: str | None = None,
    *,
    plane: str | None = None,
    data_dir: str | Path | None = None,
    account: str | None = None,
    ca_file: str | Path | None = None,
    allow_plaintext: bool = False,
) -> tuple[str | None, Context]:
    """Work out which control plane address and credential to use, and return them as `(name, context)`.

    A context holds an address and a credential. Arguments take precedence over environment variables, which take
    precedence over the contexts that `fnplane login` saved.

    `name` is the context's name. It is None if the chosen server has no saved context, and is not a `fnplane up` on
    this machine either.
    """
    if not (server or plane or data_dir):
        server, plane, data_dir = _env("SERVER"), _env("PLANE"), _env("DATA_DIR")
    name, context = (
        _context_for_server(parse_origin(server), plane, data_dir) if server else _selected_context(plane, data_dir)
    )
    token, secret = token or _env("TOKEN"), _env("BOOTSTRAP_SECRET")
    if token or secret:
        context = replace(context, token=token, bootstrap_secret=secret, renewal=None)
    context = replace(
        context,
        account=account or _env("ACCOUNT") or context.account,
        ca_file=str(ca_file or _env("CA_FILE") or context.ca_file or "") or None,
        allow_plaintext=allow_plaintext or context.allow_plaintext or _env_flag("ALLOW_PLAINTEXT"),
    )
    require_tls(context.server, context.allow_plaintext)
    return name, context


def parse_origin(server: str) -> str:
    """Validate a server address, and return it as `scheme://host[:port]`.

    If `server` is a comma-separated list, only its first address is used.
    """
    try:
        url = httpx.URL(server.partition(",")[0].strip())  # An agent's FNPLANE_SERVER may list several replicas.
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.raw_path != b"/":
        raise Invalid("The server must look like https://HOST[:PORT].")
    return str(url).rstrip("/")


def require_tls(url: str, allow_plaintext: bool) -> None:
    """Raise `Invalid` if `url` is plain HTTP to another machine, unless plaintext is allowed."""
    if is_exposed(url) and not allow_plaintext:
        raise Invalid(f"Credentials would cross the network to {url} in clear. Use https, or --allow-plaintext.")


def _env(name: str) -> str | None:
    return os.getenv(f"FNPLANE_{name}", "").strip() or None


def _env_flag(name: str) -> bool:
    return (_env(name) or "").lower() in ("1", "true", "t", "yes", "y", "on")


def _context_for_server(server: str, plane: str | None, data_dir: str | Path | None) -> tuple[str | None, Context]:
    """Find the context (a control plane's address and credential) for a server URL. Return `(name, context)`.

    The contexts that `fnplane login` saved are searched first, or only the one named `plane` if that is given. The
    `fnplane up` processes on this machine are searched next, or only the one that uses `data_dir` if that is given.

    If nothing matches, the name is None and the context has no credential.
    """
    saved = contexts.load()
    for name in [plane] if plane else [saved.current, *saved.contexts]:
        if name != LOCAL and saved.require(name).server == server:
            return name, saved.require(name)
    for directory in [Path(data_dir)] if data_dir else local.running_data_dirs():
        if (context := _local_context(directory)) and _is_same_server(context.server, server):
            return LOCAL, context
    return None, Context(server)


def _is_same_server(first: str, second: str) -> bool:
    return first.replace("//localhost:", "//127.0.0.1:") == second.replace("//localhost:", "//127.0.0.1:")


def _selected_context(plane: str | None, data_dir: str | Path | None) -> tuple[str, Context]:
    """Return the name and the context (a control plane's address and credential) that the user selected.

    `plane` names a saved context, and `data_dir` selects the `fnplane up` that runs in that directory. If both are
    given, the saved context wins. If neither is given, the current context is returned.
    """
    if data_dir and plane in (None, LOCAL):
        if context := _local_context(Path(data_dir)):
            return LOCAL, context
        raise Unreachable(f"`fnplane up` is not running in {data_dir}, or this user may not read that directory.")
    saved = contexts.load()
    if (name := plane or saved.current) != LOCAL:
        return name, saved.require(name)
    directory = local_data_dir()
    return LOCAL, (directory and _local_context(directory)) or Context(_DEFAULT_SERVER)


def local_data_dir() -> Path | None:
    """Return the data directory of this user's running `fnplane up`, or None if none is running.

    If several are running, return the default data directory if one of them uses it. Otherwise the choice is ambiguous,
    so raise `Conflict`.
    """
    running, default = local.running_data_dirs(), local_paths.default_data_dir(os.environ).absolute()
    if len(running) > 1 and default not in running:
        raise Conflict(f"Several control planes run here. Choose one with --data-dir: {', '.join(map(str, running))}.")
    return default if default in running else next(iter(running), None)


def _local_context(directory: Path) -> Context | None:
    """Return the address and credential of the `fnplane up` that is running in a data directory, or None."""
    if not (server := local.running_url(directory)):
        return None
    secret, ca_file = (
        local.read_if_allowed(directory / name) or None
        for name in (local_paths.BOOTSTRAP_SECRET_FILE, local_paths.CA_PATH_FILE)
    )
    return Context(server, bootstrap_secret=secret, ca_file=ca_file, allow_plaintext=True)
