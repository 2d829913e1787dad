"""The asyncio client. The blocking client reuses its methods."""

import re
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from fnplane.client.accounts import AccountMethods
from fnplane.client.bundles import BundleMethods
from fnplane.client.calls import CallMethods
from fnplane.client.config import resolve_context
from fnplane.client.models import Json
from fnplane.client.registries import RegistryMethods
from fnplane.client.rollouts import RolloutMethods
from fnplane.client.secrets import SecretMethods
from fnplane.client.session import ApiSession
from fnplane.client.tasks import TaskMethods

_HAS_ADMIN_ROUTE = re.compile(r"^(/v2/nvcf|/v1/nvct)(?=/(?!(accounts|clients|instances|tokens|pexec|exec)\b))")
"""Matches the prefix (`/v2/nvcf` or `/v1/nvct`) of an API path that an admin can use for any account.

To act for another account, the client inserts `/accounts/{id}` after the matched prefix.
"""


class ClientOptions(TypedDict, total=False):
    """The keyword arguments of `Client` and `AsyncClient`."""

    plane: str | None
    """The name of the context to use: a control plane's address and credential that `fnplane login` saved."""
    data_dir: str | Path | None
    """Connect to the `fnplane up` that runs on this machine with this data directory."""
    account: str | None
    """The account to manage instead of the credential's own. Only an admin may set it.

    Calls to functions still use the admin's own account.
    """
    ca_file: str | Path | None
    """A file of CA certificates to trust instead of the system's."""
    allow_plaintext: bool
    """Allow credentials to be sent without TLS to another machine."""


class ApiMethods(
    CallMethods, RolloutMethods, TaskMethods, AccountMethods, BundleMethods, RegistryMethods, SecretMethods
):
    """All of the client's API methods, as coroutines."""

    def __init__(self, session: ApiSession) -> None:
        self._session = session
        self._function_ids = {}

    async def request(self, method: str, path: str, *, json: Any = None, params: Json | None = None) -> Any:
        """Send a request to any API route, and return the response's JSON.

        It uses the same credential and account, and raises the same errors, as the other methods.
        """
        path = _HAS_ADMIN_ROUTE.sub(lambda root: self._session.account_root(root[0]), "/" + path.lstrip("/"))
        return await self._session.request_json(method, path, json=json, params=params or {})

    async def token(self) -> str:
        """Return the bearer token in use, so that another library or program can use it."""
        return await self._session.token()

    async def health(self) -> dict[str, str]:
        """Return the error of each control plane service that is not ready, by service name.

        The result is empty if all services are ready. No credential is needed.
        """
        async with self._session.open_stream("GET", "/health", anonymous=True) as response:
            body = self._session.parse_json(await response.aread())
        return {} if response.is_success else body.get("services") or {"plane": body.get("detail", "It is down.")}

    async def close(self) -> None:
        """Close the client's connections."""
        await self._session.http.aclose()


class AsyncClient(ApiMethods):
    """The asyncio client for fnplane's API.

    With no arguments, it finds its control plane and credential in the same way as the `fnplane` command.
    """

    def __init__(self, server: str | None = None, token: str | None = None, **options: Unpack[ClientOptions]) -> None:
        import asyncio

        super().__init__(ApiSession(*resolve_context(server, token, **options), None, asyncio.sleep, asyncio.to_thread))
        self.server = self._session.context.server

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
