"""HTTP routes that tell another service whether an agent's token is valid. They need no credential but that token."""

from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, Field

from fnplane_contracts.errors import HeadersTooLarge, Unauthenticated
from fnplane_core.identity.clusters import AGENT_SUBJECT, AUDIENCE_PREFIX
from fnplane_core.service import PUBLIC, provided, router
from fnplane_icms.agents.identity import cluster_id_of, verify_agent
from fnplane_icms.inventory.store import ClusterStore

routes = router("/v1")


class AgentTokenQuery(BaseModel):
    token: str = Field(min_length=1, repr=False)
    """The agent's token to check."""


class ActiveToken(BaseModel):
    active: Literal[True] = True
    """True, because the token is valid."""
    sub: str = AGENT_SUBJECT
    """The token's subject."""
    aud: str
    """The token's audience, which names the cluster."""
    iss: str
    """The token's issuer."""
    cluster_id: UUID
    """The id of the cluster that the token belongs to."""
    token_type: str = "psat"
    """Always `psat`, for a projected service account token."""


class InactiveToken(BaseModel):
    active: Literal[False] = False
    """False, because the token is not valid."""
    error: str
    """Why the token is not valid."""


@routes.post("/nvca/tokens/introspect", dependencies=PUBLIC)
@routes.post("/si/oidc/tokens/introspect", dependencies=PUBLIC)
@routes.post("/si/oidc/token/introspect", dependencies=PUBLIC)
async def introspect(
    body: AgentTokenQuery, clusters: Annotated[ClusterStore, provided(ClusterStore)]
) -> ActiveToken | InactiveToken:
    """Check whether a cluster agent's token is valid, and return its cluster.

    An invalid token gets status 200 with `active` set to false.
    """
    try:
        cluster = verify_agent(body.token, await clusters.get(cluster_id_of(body.token)))
    except (Unauthenticated, HeadersTooLarge) as error:
        return InactiveToken(error=str(error))
    return ActiveToken(aud=f"{AUDIENCE_PREFIX}{cluster.id}", iss=cluster.issuer, cluster_id=cluster.id)
