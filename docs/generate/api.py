"""Generates the API page from the services' OpenAPI documents."""

import re
from collections.abc import Iterator
from typing import Any

from docs.generate.documents import openapi_documents
from docs.generate.markdown import bullets, escape, page, paragraph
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

Send a token or an API key as `Authorization: Bearer ...`. Each operation below lists scopes (permissions) in
parentheses, and your credential must have at least one of them. For an operation marked *special*, OpenAPI describes
the credential. Errors are RFC 9457 problem documents.

This page omits fnplane's internal routes. [Direct calls](../how-to/call.md), the [OpenAI routes](../how-to/llm.md), and
[gRPC and WebSocket](../how-to/grpc-websocket.md) have their own pages.

## Admin routes

An admin acts for another account by inserting `/accounts/{ncaId}` after `/v2/nvcf` or `/v1/nvct`, as in
`/v2/nvcf/accounts/vision/functions`. The admin's scope needs the prefix `admin:`, as in `admin:list_functions`. This
works for the `api` and `tasks` operations that take a scope, unless the operation's path starts with
`/v2/nvcf/accounts`, `/v2/nvcf/clients`, `/v2/nvcf/instances` or `/v2/nvcf/tokens`.
"""
_SHARED_NOTE = "The `/debug` routes exist only with `FNPLANE_DEBUG_ROUTES`."
_SERVICE_NOTES = {
    "api": "This service manages functions, deployments and accounts.",
    "invocation": "This service calls functions.",
    "tasks": "This service runs batch tasks.",
    "apikeys": "This service issues tokens and API keys. A key's owner is the user named in the `Key-Owner-Id` header "
    "or in `{user}`. Its issuer is the service named in the `Key-Issuer-Id` header. A namespace is where a key is "
    "used: `nvcf` for functions, `nvct` for tasks.",
    "icms": "This service manages clusters. `/v1[/si]` means either `/v1` or `/v1/si`.",
    "ess": "This service stores secrets. Each secret belongs to an entity: a function, task or account.",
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
        subdomain = "".join(f" The service's subdomain is `{label}`." for label in CORE_SERVICES[name].subdomains[:1])
        blocks += [f"## `{name}`", paragraph(_SERVICE_NOTES[name] + subdomain), bullets(_entries(own[name]))]
    return page("HTTP API", _INTRODUCTION, *blocks)


def _public_operations(document: dict[str, Any]) -> _Operations:
    return {
        (method.upper(), path): operation
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if not (path.startswith(_INTERNAL_PREFIXES) or operation["operationId"].endswith(OPERATION_ID_SUFFIX))
    }


def _entries(operations: _Operations) -> Iterator[str]:
    """Yield one line of the API page for each operation.

    Operations that have the same method, requirements and summary share one line, which lists all of their paths.
    """
    paths_by_entry: dict[tuple[str, str, str], list[str]] = {}
    for (method, path), operation in operations.items():
        entry = method, _requirements(operation), _first_sentence(operation["description"])
        paths_by_entry.setdefault(entry, []).append(path)
    for (method, requirements, sentence), paths in paths_by_entry.items():
        if len(paths) == 2 and paths[1] == paths[0].replace("/v1/", "/v1/si/"):
            paths = [paths[0].replace("/v1/", "/v1[/si]/")]
        yield f"`{method} {'` or `'.join(paths)}` ({requirements}): {escape(sentence)}"


def _requirements(operation: dict[str, Any]) -> str:
    """Return the text that the API page shows in parentheses after an operation.

    It says which scopes or credential a caller needs, and whether the operation is deprecated.
    """
    scopes = operation.get(SCOPES_EXTENSION, ())
    if ACCOUNT_SCOPES.issubset(scopes):
        needed = "any function or task scope"
    elif scopes:
        needed = ", ".join(f"`{scope}`" for scope in scopes)
    else:
        needed = "*special*" if "security" in operation else "no credential"
    return needed + ("; deprecated" if operation.get("deprecated") else "")


def _first_sentence(description: str) -> str:
    return re.split(r"(?<=\.)\s", description, maxsplit=1)[0]
