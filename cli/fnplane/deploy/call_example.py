"""Builds the URL and the `curl` command that `fnplane deploy` prints for a function."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fnplane.client.config import resolve_context
from fnplane.client.contexts import LOCAL
from fnplane.client.lookup import named_path
from fnplane_contracts.api.functions import FunctionDefinition, as_path
from fnplane_contracts.api.llm import llm_configs_of, served_model
from fnplane_contracts.hosts import is_exposed, is_loopback

_GRPC_PATH = "/grpc"
_REQUEST_FILE = "request.json"
_LLM_REQUESTS: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello!"}]},
    "/v1/responses": {"input": "Hello!"},
    "/v1/completions": {"prompt": "Once upon a time"},
    "/v1/embeddings": {"input": "Hello!"},
}


@dataclass(frozen=True)
class CallExample:
    """How to call a function from a shell."""

    url: str
    command: str | None
    """A command for a POSIX shell or, on Windows, for PowerShell. It is None if `curl` cannot call the function."""


def call_example(
    server: str,
    definition: FunctionDefinition,
    function_id: str,
    connection: Mapping[str, Any],
    *,
    owner: str | None = None,
    folder: Path | None = None,
) -> CallExample:
    """Return a function's URL, and a `curl` command that calls it.

    `connection` holds the options, such as `--server`, with which the user reached the control plane. The command never
    holds a credential, but gets one from `fnplane token`. If an admin deployed for another account, `owner`, that token
    cannot call the function, so the command reads one of the owner's keys from the variable `KEY` instead.

    The request body is the file `request.json` in `folder`, if there is one.
    """
    function_url, path = server + named_path(definition.name, owner), as_path(definition.inference_url)
    if path == _GRPC_PATH:
        return CallExample(function_url, None)
    url, body = function_url + path, "{}"
    llm_request = _llm_request(server, function_url, definition, function_id)
    # A request file names its model as the function's server does, which the control plane's OpenAI routes refuse.
    if folder and (folder / _REQUEST_FILE).is_file() and not _limits_tokens(definition):
        body = f"@{(folder / _REQUEST_FILE).absolute()}"
    elif llm_request:
        url, body = llm_request
    context_name, context = resolve_context(**connection)
    words = ["-L", url, *_transport_options(url, context.ca_file), "-H", "Content-Type: application/json"]
    token = _key_variable(owner) if owner else _token_substitution(server, context_name, context.ca_file, connection)
    options = f'{_join(words)} -H "Authorization: Bearer {token}"'
    if _is_powershell() and not body.startswith("@"):
        # Windows PowerShell drops the double quotes inside an argument, so JSON goes through standard input.
        return CallExample(url, f"{_join([body])} | curl.exe {options} -d '@-'")
    return CallExample(url, f"{'curl.exe' if _is_powershell() else 'curl'} {options} -d {_join([body])}")


def _limits_tokens(definition: FunctionDefinition) -> bool:
    return any(served_model(config).token_limit for config in llm_configs_of(definition).values())


def _llm_request(
    server: str, function_url: str, definition: FunctionDefinition, function_id: str
) -> tuple[str, str] | None:
    """Return the URL and body of an OpenAI request to one of the function's models, or None if it serves none.

    A function with a token limit refuses direct calls, so its request goes to the control plane's OpenAI routes.
    """
    for endpoint, fields in _LLM_REQUESTS.items():
        for model, config in llm_configs_of(definition).items():
            if endpoint in served_model(config).endpoints:
                root, name = (server, f"{function_id}/{model}") if _limits_tokens(definition) else (function_url, model)
                return root + endpoint, json.dumps({"model": name} | fields)
    return None


def _transport_options(url: str, ca_file: str | None) -> list[str]:
    """Return the options with which `curl` reaches a URL in the same way as the Python client."""
    parts, options = urlsplit(url), []
    if "[" in url:
        options.append("--globoff")
    if ca_file and parts.scheme == "https":
        options += ["--cacert", str(Path(ca_file).absolute())]
    if is_loopback(parts.hostname or "") and {f"{parts.scheme}_proxy", "all_proxy"} & set(map(str.lower, os.environ)):
        options += ["--noproxy", "*"]
    return options


def _token_substitution(
    server: str, context_name: str | None, ca_file: str | None, connection: Mapping[str, Any]
) -> str:
    """Return the shell expression whose value is the user's credential.

    It always names the control plane. Otherwise, after a change of the current context, the command would send one
    control plane's credential to another.
    """
    is_chosen_by_options = any(connection.get(name) for name in ("server", "plane", "data_dir"))
    data_dir = connection.get("data_dir") if is_chosen_by_options else os.getenv("FNPLANE_DATA_DIR")
    if context_name == LOCAL and data_dir:
        options = ["--data-dir", str(Path(data_dir).absolute())]
    elif context_name in (None, LOCAL):
        options = ["--server", server]
    else:
        options = ["--plane", str(context_name)]
    if ca_file and (connection.get("ca_file") or os.getenv("FNPLANE_CA_FILE")):
        options += ["--ca-file", str(Path(ca_file).absolute())]
    if is_exposed(server):
        options.append("--allow-plaintext")
    if shutil.which("fnplane"):
        return f"$({_join(['fnplane', 'token', *options])})"
    return f"$({'& ' if _is_powershell() else ''}{_join([sys.executable, '-m', 'fnplane', 'token', *options])})"


def _key_variable(owner: str) -> str:
    return "$env:KEY" if _is_powershell() else f"${{KEY:?set it to an API key of the account {owner}}}"


def _is_powershell() -> bool:
    return sys.platform == "win32"


def _join(words: Iterable[str]) -> str:
    """Return the words as part of a command line, quoted for the user's shell."""
    if not _is_powershell():
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w-]+", word) else "'" + word.replace("'", "''") + "'" for word in words)
