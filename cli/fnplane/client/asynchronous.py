"""The client for asyncio, in which every method is written."""

import re
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from fnplane.client.accounts import Accounts
from fnplane.client.calls import Calls
from fnplane.client.finding import find
from fnplane.client.link import Link
from fnplane.client.models import Json
from fnplane.client.tasks import Tasks

_WITH_TWINS = re.compile(r"^(/v2/nvcf|/v1/nvct)(?=/(?!(accounts|clients|instances|tokens|pexec|exec)\b))")


class Options(TypedDict, total=False):
    plane: str | None
    """The name of a context that `fnplane login` saved."""
    data_dir: str | Path | None
    """That of a `fnplane up` on this machine."""
    account: str | None
    """For an admin, the account to act for."""
    ca_file: str | Path | None
    allow_plaintext: bool


class Methods(Calls, Tasks, Accounts):
    def __init__(self, link: Link) -> None:
        self._link = link
        self._called = {}

    async def request(self, method: str, path: str, *, json: Any = None, params: Json | None = None) -> Any:
        """The JSON of any route of the API, with the same credential, account and errors as the other methods."""
        path = _WITH_TWINS.sub(lambda root: self._link.within(root[0]), "/" + path.lstrip("/"))
        return await self._link.ask(method, path, json=json, params=params or {})

    async def token(self) -> str:
        """The credential in use, for another library or program."""
        return await self._link.token()

    async def health(self) -> dict[str, str]:
        """What ails each service that is not ready; empty if all is well. It needs no credential."""
        async with self._link.opening("GET", "/health", anonymous=True) as response:
            found = self._link.parse(await response.aread())
        return {} if response.is_success else found.get("services") or {"plane": found.get("detail", "It is down.")}

    async def close(self) -> None:
        await self._link.http.aclose()


class AsyncClient(Methods):
    """With no arguments it finds its plane and credential as the `fnplane` command does."""

    def __init__(self, server: str | None = None, token: str | None = None, **options: Unpack[Options]) -> None:
        import asyncio

        super().__init__(Link(*find(server, token, **options), None, asyncio.sleep, asyncio.to_thread))
        self.server = self._link.context.server

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
