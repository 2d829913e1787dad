"""The HTTP route from which `ess` and `tasks` learn whether an assertion is revoked. It needs no other credential."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request
from pydantic import ValidationError

from fnplane_core.errors import Unauthenticated
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.origins import PATH, ClusterAssertion, Origin, Validity
from fnplane_core.identity.tokens import Unverified
from fnplane_core.service import Guard, part, provided, router
from fnplane_icms.clusters.store import ClusterStore

routes = router()


class Notaries:
    def __init__(self, by_audience: Mapping[str, Issuer]) -> None:
        self._by_audience = by_audience

    async def origin_of(self, token: str) -> Origin:
        """Verify an assertion, and return the cluster and instance that it was issued for."""
        for audience in self._by_audience.keys() & set(Unverified.of(token).audiences):
            claims = await self._by_audience[audience].verify(token)
            with suppress(ValidationError):
                if origin := ClusterAssertion.model_validate(claims.get("assertion")).origin:
                    return origin
        raise Unauthenticated("The credential is not an assertion that a cluster was given.")


class AssertionGuard(Guard):
    async def admit(self, request: Request) -> Origin:
        return await part(request, Notaries).origin_of(bearer_of(request.headers.get("authorization")))


@routes.get(PATH)
async def check_assertion(
    origin: Annotated[Origin, Depends(AssertionGuard())], clusters: Annotated[ClusterStore, provided(ClusterStore)]
) -> Validity:
    """Check whether the assertion in the `Authorization` header has been revoked.

    An assertion is revoked when its cluster is deleted, the cluster's keys are revoked, or the instance's account
    withdraws from the cluster.
    """
    return Validity(revoked=await _is_revoked(origin, clusters))


async def _is_revoked(origin: Origin, clusters: ClusterStore) -> bool:
    cluster = await clusters.get(origin.cluster_id)
    if cluster is None or cluster.key_generation > origin.key_generation:
        return True
    if origin.account is None or cluster.is_open_to(origin.account):
        return False
    # The cluster's owner can erase a withdrawal by ending the offer, so the absence of a withdrawal proves nothing. An
    # instance that was placed before consent was required keeps its assertions for as long as it has a claim.
    return cluster.is_refused_by(origin.account) or origin.instance_id not in (await clusters.ledger(cluster.id)).claims
