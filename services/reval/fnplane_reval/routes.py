from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import ValidationError

from fnplane_core.clients.reval import ChartAssertion, Question, Verdict
from fnplane_core.errors import Forbidden
from fnplane_core.identity import Principal, Scope, tokens
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import Guard, part, provided, requires, router
from fnplane_core.service.guards import ScopeGuard
from fnplane_reval.service import Reviews

routes = router("/v1")


class RendererGuard(Guard):
    """A token or, from an agent, the assertion of an instance that it has been assigned."""

    async def admit(self, request: Request) -> Principal | ChartAssertion:
        bearer = bearer_of(request.headers.get("authorization"))
        if bearer.startswith(KEY_PREFIX) or tokens.Unverified.of(bearer).issuer != tokens.NOTARY:
            return await ScopeGuard(Scope.RENDER_CHARTS).admit(request)
        claims = await part(request, Issuer).verify(bearer)
        try:
            return ChartAssertion.model_validate(claims.get("assertion"))
        except ValidationError:
            raise Forbidden("The assertion names no chart.") from None


TheReviews = Annotated[Reviews, provided(Reviews)]
Renderer = Annotated[Principal | ChartAssertion, Depends(RendererGuard())]


@routes.post("/validate", dependencies=[requires(Scope.VALIDATE_CHARTS)])
async def validate_chart(body: Question, reviews: TheReviews) -> Verdict:
    return await reviews.validate(body)


@routes.post("/render")
async def render_chart(body: Question, caller: Renderer, reviews: TheReviews, response: Response) -> Verdict:
    if isinstance(caller, ChartAssertion) and caller.helm_chart != body.helm_chart:
        raise Forbidden("The assertion is for another chart.")
    response.headers["cache-control"] = "no-store"
    return await reviews.render(body)
