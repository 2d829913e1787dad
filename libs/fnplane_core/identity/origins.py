"""Tying an assertion to the cluster keys that obtained it, so that it is revoked with them."""

from uuid import UUID

import httpx

from fnplane_core.clients.base import Client, unavailable_if_too_old
from fnplane_core.clients.credentials import fixed
from fnplane_core.errors import Unauthenticated
from fnplane_core.identity.tokens import Claims
from fnplane_core.wire import Document, Wire

PATH = "/internal/v1/assertion"
_DEADLINE_SECONDS = 3  # Well within that of the request which waits for the answer.


class Origin(Wire):
    cluster_id: UUID
    key_generation: int
    instance_id: str | None = None
    account: str | None = None
    """The account whose withdrawal from the cluster revokes the assertion."""


class ClusterAssertion(Document):
    """Any assertion. One that `icms` gave to a cluster has an origin."""

    origin: Origin | None = None


class Validity(Wire):
    revoked: bool


class _Introspection(Client):
    """Its credential is the assertion in question."""

    service = "icms"

    async def validity(self) -> Validity:
        with unavailable_if_too_old("The icms service is of an older release."):
            return await self._ask(Validity, "GET", PATH, deadline=_DEADLINE_SECONDS)


class Revocations:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def require_unrevoked(self, token: str, claims: Claims) -> None:
        """Checks a verified assertion with `icms`. Raises `Unauthenticated`, or `Unavailable` if that is down."""
        has_origin = isinstance(data := claims.get("assertion"), dict) and data.get("origin")
        if has_origin and (await _Introspection(self._http, fixed(token)).validity()).revoked:
            raise Unauthenticated(
                "The assertion's cluster has been deleted, has a new key, or is no longer open to the account."
            )
