"""Generates the API page from the services' OpenAPI documents."""

import re
from collections.abc import Iterator
from typing import Any

from docs.generate.documents import openapi_documents
from docs.generate.markdown import bullets, escape, page
from fnplane_contracts.scopes import ACCOUNT_SCOPES
from fnplane_contracts.services import CORE_SERVICES
from fnplane_core.service.admin_routes import OPERATION_ID_SUFFIX, SCOPES_EXTENSION

_INTRODUCTION = """
This page lists the operations of fnplane's HTTP API, by service. Each service describes all of its operations,
parameters and fields in an OpenAPI document at `/v3/openapi`, which needs no credential:

```sh
curl http://localhost:8080/v3/openapi                                # api
curl -H "Host: tasks.localhost" http://localhost:8080/v3/openapi     # another service, by its subdomain
```

Send a token or an API key as `Authorization: Bearer ...`. It needs any one of the scopes in parentheses. An operation
marked *special* has its own rule, which its description in OpenAPI gives. Errors are RFC 9457 problem documents.

The routes that only services, agents and workers call are left out here. [Direct calls](../how-to/call.md), the
[OpenAI routes](../how-to/llm.md), and [gRPC and WebSocket](../how-to/grpc-websocket.md) have their own pages.

## Admin routes

An admin acts for another account by inserting `/accounts/{ncaId}` after `/v2/nvcf` or `/v1/nvct`, as in
`/v2/nvcf/accounts/vision/functions`. The scope then needs the prefix `admin:`. Every operation of `api` and `tasks`
that takes a scope has such a route, except those under `accounts`, `clients`, `instances` and `tokens`.
"""
_SHARED_NOTE = "The `/debug` routes exist only with `FNPLANE_DEBUG_ROUTES`."
_SERVICE_NOTES = {
    "api": "This service manages functions, deployments and accounts.",
    "invocation": "This service calls functions.",
    "tasks": "This service runs batch tasks.",
    "apikeys": "This service issues tokens and API keys.",
    "icms": "This service manages clusters. In a path, `[/si]` is optional.",
    "ess": "This service stores secrets.",
    "reval": "This service validates Helm charts.",
}
_INTERNAL_PREFIXES = ("/internal/", "/v1/agent/", "/v1/nvct/worker/")

_Operations = dict[tuple[str, str], dict[str, Any]]
"""OpenAPI operations, by method and path."""


def render() -> str:
    by_service = {name: _public_operations(document) for name, document in openapi_documents().items()}
    shared = {
        key: operation
        for key, operation in by_service["api"].items()
        if all(key in operations for operations in by_service.values())
    }
    blocks = ["## Every service", _SHARED_NOTE, bullets(_entries(shared))]
    own = {
        name: {key: operation for key, operation in operations.items() if key not in shared}
        for name, operations in by_service.items()
    }
    for name in sorted(filter(own.get, own), key=list(_SERVICE_NOTES).index):
        subdomain = "".join(f" Its subdomain is `{label}`." for label in CORE_SERVICES[name].subdomains[:1])
        blocks += [f"## `{name}`", _SERVICE_NOTES[name] + subdomain, bullets(_entries(own[name]))]
    return page("HTTP API", _INTRODUCTION, *blocks)


def _public_operations(document: dict[str, Any]) -> _Operations:
    return {
        (method.upper(), path): operation
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if not (path.startswith(_INTERNAL_PREFIXES) or operation["operationId"].endswith(OPERATION_ID_SUFFIX))
    }


def _entries(operations: _Operations) -> Iterator[str]:
    """Yield one entry for each operation, or for each group of paths that are described alike."""
    paths_by_entry: dict[tuple[str, str, str], list[str]] = {}
    for (method, path), operation in operations.items():
        entry = method, _requirements(operation), _first_sentence(operation["description"])
        paths_by_entry.setdefault(entry, []).append(path)
    for (method, requirements, sentence), paths in paths_by_entry.items():
        if len(paths) == 2 and paths[1] == paths[0].replace("/v1/", "/v1/si/"):
            paths = [paths[0].replace("/v1/", "/v1[/si]/")]
        yield f"`{method} {'` or `'.join(paths)}` ({requirements}): {escape(sentence)}"


def _requirements(operation: dict[str, Any]) -> str:
    """Return what a caller needs for an operation, and whether it is deprecated."""
    scopes = operation.get(SCOPES_EXTENSION, ())
    if ACCOUNT_SCOPES.issubset(scopes):
        needed = "any user's scope"
    elif scopes:
        needed = ", ".join(f"`{scope}`" for scope in scopes)
    else:
        needed = "*special*" if "security" in operation else "no credential"
    return needed + ("; deprecated" if operation.get("deprecated") else "")


def _first_sentence(description: str) -> str:
    return re.split(r"(?<=\.)\s", description, maxsplit=1)[0]
