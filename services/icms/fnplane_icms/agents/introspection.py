"""Telling another service whether an agent's token is good. The token is the only credential."""

from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, Field

from fnplane_core.errors import HeadTooLarge, Unauthenticated
from fnplane_core.identity.clusters import AGENT_SUBJECT, AUDIENCE_PREFIX
from fnplane_core.service import PUBLIC, provided, router
from fnplane_icms.agents.identity import cluster_named_by, verify_agent
from fnplane_icms.clusters.store import ClusterStore

routes = router("/v1")


class Question(BaseModel):
    token: str = Field(min_length=1, repr=False)


class Active(BaseModel):
    active: Literal[True] = True
    sub: str = AGENT_SUBJECT
    aud: str
    iss: str
    cluster_id: UUID
    token_type: str = "psat"


class Inactive(BaseModel):
    active: Literal[False] = False
    error: str


@routes.post("/nvca/tokens/introspect", dependencies=PUBLIC)
@routes.post("/si/oidc/tokens/introspect", dependencies=PUBLIC)
@routes.post("/si/oidc/token/introspect", dependencies=PUBLIC)
async def introspect(body: Question, clusters: Annotated[ClusterStore, provided(ClusterStore)]) -> Active | Inactive:
    try:
        cluster = verify_agent(body.token, await clusters.get(cluster_named_by(body.token)))
    except (Unauthenticated, HeadTooLarge) as error:
        return Inactive(error=str(error))
    return Active(aud=f"{AUDIENCE_PREFIX}{cluster.id}", iss=cluster.issuer, cluster_id=cluster.id)
