"""The clients of `icms`, the service that manages clusters and instances."""

from uuid import UUID

import httpx

from fnplane_core.clients.base import Client, unavailable_if_too_old
from fnplane_core.clients.credentials import fixed
from fnplane_core.errors import Unauthenticated
from fnplane_core.identity.tokens import Claims
from fnplane_core.wire import Document, Wire

PATH = "/internal/v1/assertion"
_DEADLINE_SECONDS = 3  # Well within the deadline of the request that waits for this check.


class Origin(Wire):
    """The cluster keys that obtained an assertion. Revoking those keys revokes the assertion."""

    cluster_id: UUID
    """The id of the cluster that obtained the assertion."""
    key_generation: int
    """The generation of the cluster's keys at that time."""
    instance_id: str | None = None
    """The instance that the assertion was issued for."""
    account: str | None = None
    """The account whose withdrawal from the cluster revokes the assertion."""


class ClusterAssertion(Document):
    """The part that all assertions have in common."""

    origin: Origin | None = None
    """The cluster that obtained the assertion. Present only if `icms` issued it to a cluster."""


class Validity(Wire):
    """Whether an assertion that was issued to a cluster is still valid."""

    revoked: bool
    """Whether the assertion has been revoked."""


class _Introspection(Client):
    """Asks `icms` whether an assertion is revoked. The assertion itself is the client's credential."""

    service = "icms"

    async def validity(self) -> Validity:
        with unavailable_if_too_old("The icms service is of an older release."):
            return await self._ask(Validity, "GET", PATH, deadline=_DEADLINE_SECONDS)


class Revocations:
    """Checks with `icms` that an assertion issued to a cluster has not been revoked."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def require_unrevoked(self, token: str, claims: Claims) -> None:
        """Raise `Unauthenticated` if a verified assertion is revoked, or `Unavailable` if `icms` is down.

        An assertion that was not issued to a cluster passes without a request.
        """
        has_origin = isinstance(data := claims.get("assertion"), dict) and data.get("origin")
        if has_origin and (await _Introspection(self._http, fixed(token)).validity()).revoked:
            raise Unauthenticated(
                "The assertion's cluster has been deleted, has a new key, or is no longer open to the account."
            )
