"""The route that tells a client where the functions' own hosts are."""

from typing import Annotated

from fastapi import Request

from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import NotFound
from fnplane_contracts.scopes import Scope
from fnplane_contracts.services import FUNCTION_ORIGIN_PATH
from fnplane_core.server.proxies import request_origin
from fnplane_core.service import provided, requires, router
from fnplane_invocation.frontends.web.addresses import function_host
from fnplane_invocation.frontends.web.proxy import WebProxy

origins = router()


class FunctionOrigin(ApiModel):
    template: str
    """The scheme, host and port at which a function has all paths to itself, with `{functionId}` in place of its id."""


@origins.get(FUNCTION_ORIGIN_PATH, dependencies=[requires(Scope.INVOKE_FUNCTION)])
async def get_function_origin(request: Request, web: Annotated[WebProxy, provided(WebProxy)]) -> FunctionOrigin:
    """Get the origin at which a browser opens a function. The response is 404 if functions have no host names."""
    scheme, _, host = request_origin(request.scope).partition("://")
    if not (template := function_host("{functionId}", host, web.function_domain)):
        raise NotFound("Functions have no host names here, until an administrator sets FNPLANE_FUNCTION_DOMAIN.")
    return FunctionOrigin(template=f"{scheme}://{template}")
