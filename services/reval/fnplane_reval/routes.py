"""The routes that validate and render charts, and that resolve images' tags."""

from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import ValidationError

from fnplane_contracts.assertions import ChartAssertion
from fnplane_contracts.chart_validation import ChartValidationRequest, ChartValidationResponse
from fnplane_contracts.errors import Forbidden
from fnplane_contracts.images import TagLookup, TagLookupResult
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal, tokens
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import Guard, get_component, provided, requires, router
from fnplane_core.service.guards import ScopeGuard
from fnplane_reval.tags import TagResolver
from fnplane_reval.validator import ChartValidator

routes = router("/v1")


class RendererGuard(Guard):
    """Accepts a token with the scope to render charts, or a token issued to an agent for one instance's chart."""

    allowed_json_values = 65_536  # Deployments that are older than the limits must still start their instances.

    async def admit(self, request: Request) -> Principal | ChartAssertion:
        bearer = parse_bearer(request.headers.get("authorization"))
        if bearer.startswith(KEY_PREFIX) or tokens.UnverifiedToken.of(bearer).issuer != tokens.ASSERTION_ISSUER:
            return await ScopeGuard(Scope.RENDER_CHARTS).admit(request)
        claims = await get_component(request, TokenIssuer).verify(bearer)
        try:
            return ChartAssertion.model_validate(claims.get("assertion"))
        except ValidationError:
            raise Forbidden("The assertion names no chart.") from None


ChartValidatorDep = Annotated[ChartValidator, provided(ChartValidator)]
Renderer = Annotated[Principal | ChartAssertion, Depends(RendererGuard())]


@routes.post("/validate", dependencies=[requires(Scope.VALIDATE_CHARTS)])
async def validate_chart(body: ChartValidationRequest, validator: ChartValidatorDep) -> ChartValidationResponse:
    """Check a Helm chart against one or more validation policies. It is valid if it passes at least one.

    An invalid chart also gets status 200, with `valid` set to false and a list of errors.
    """
    return await validator.validate(body)


@routes.post("/render")
async def render_chart(
    body: ChartValidationRequest, caller: Renderer, validator: ChartValidatorDep, response: Response
) -> ChartValidationResponse:
    """Validate a Helm chart and, if it is valid, get the Kubernetes objects to deploy.

    The caller needs the scope `helmreval:render`. A cluster's agent may instead send the signed token (assertion) that
    it was issued for this chart.
    """
    if isinstance(caller, ChartAssertion) and caller.helm_chart != body.helm_chart:
        raise Forbidden("The assertion is for another chart.")
    response.headers["cache-control"] = "no-store"
    return await validator.render(body)


@routes.post("/resolve", dependencies=[requires(Scope.VALIDATE_CHARTS)])
async def look_up_tag(body: TagLookup, resolver: Annotated[TagResolver, provided(TagResolver)]) -> TagLookupResult:
    """Ask an image's registry which digest its tag names. A failed lookup also gets status 200, with a `reason`."""
    return await resolver.look_up(body)
