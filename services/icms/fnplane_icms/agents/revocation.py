"""The HTTP route at which the `ess` and `tasks` services ask whether an assertion has been revoked.

An assertion is a signed token that gives one instance access to a service. The assertion being checked is the only
credential that the request needs.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request
from pydantic import ValidationError

from fnplane_contracts.assertions import ASSERTION_VALIDITY_PATH, AssertionOrigin, AssertionValidity, ClusterAssertion
from fnplane_contracts.errors import Unauthenticated
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.identity.tokens import UnverifiedToken
from fnplane_core.service import Guard, get_component, provided, router
from fnplane_icms.inventory.store import ClusterStore

routes = router()


class AssertionVerifier:
    """Verifies an assertion that was issued for an instance. Its audience may be any of several services."""

    def __init__(self, by_audience: Mapping[str, TokenIssuer]) -> None:
        self._by_audience = by_audience

    async def origin_of(self, token: str) -> AssertionOrigin:
        """Verify an assertion, and return the cluster and instance that it was issued for."""
        for audience in self._by_audience.keys() & set(UnverifiedToken.of(token).audiences):
            claims = await self._by_audience[audience].verify(token)
            with suppress(ValidationError):
                if origin := ClusterAssertion.model_validate(claims.get("assertion")).origin:
                    return origin
        raise Unauthenticated("The credential is not an assertion that a cluster was given.")


class AssertionGuard(Guard):
    """Accepts a request whose bearer token is an assertion, a signed token that was issued for an instance.

    The route receives the cluster and the instance that the assertion was issued for.
    """

    async def admit(self, request: Request) -> AssertionOrigin:
        return await get_component(request, AssertionVerifier).origin_of(
            parse_bearer(request.headers.get("authorization"))
        )


@routes.get(ASSERTION_VALIDITY_PATH)
async def check_assertion(
    origin: Annotated[AssertionOrigin, Depends(AssertionGuard())],
    clusters: Annotated[ClusterStore, provided(ClusterStore)],
) -> AssertionValidity:
    """Check whether the instance's access token in `Authorization` has been revoked.

    Such a token is called an assertion. It is revoked when the instance's cluster is deleted, the cluster's keys are
    revoked, or the instance's account withdraws from the cluster. A withdrawal does not revoke the token with which a
    task reports its progress and uploads its files.
    """
    return AssertionValidity(revoked=await _is_revoked(origin, clusters))


async def _is_revoked(origin: AssertionOrigin, clusters: ClusterStore) -> bool:
    cluster = await clusters.get(origin.cluster_id)
    if cluster is None or cluster.key_generation > origin.key_generation:
        return True
    if origin.account is None or cluster.is_open_to(origin.account):
        return False
    # The cluster's owner can erase a withdrawal by ending the offer, so the absence of a withdrawal proves nothing. An
    # instance that was placed before consent was required keeps its assertions for as long as it has a claim.
    return cluster.is_refused_by(origin.account) or origin.instance_id not in (await clusters.ledger(cluster.id)).claims
