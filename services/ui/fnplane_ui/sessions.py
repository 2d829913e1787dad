"""Signing in and out. The credential goes into a sealed cookie, and no page ever gets it."""

import re
import secrets
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import StringConstraints

from fnplane_core.errors import DomainError, Forbidden, Misconfigured, Unauthenticated
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import PUBLIC, provided, router
from fnplane_core.service.caller_routes import Caller
from fnplane_core.wire import Wire
from fnplane_ui.cookies import Cookies, Errand, Refusal, Session
from fnplane_ui.guards import OWN_PAGE, TheSession
from fnplane_ui.oidc import Grant, Provider
from fnplane_ui.plane import Plane
from fnplane_ui.settings import Settings

routes = router("/ui")

TheCookies = Annotated[Cookies, provided(Cookies)]
ThePlane = Annotated[Plane, provided(Plane)]
TheProvider = Annotated[Provider, provided(Provider)]
TheSettings = Annotated[Settings, provided(Settings)]

_HOME, _CALLBACK = "/ui/", "/ui/oidc/callback"
_TOKEN = re.compile(r"eyJ[\w-]*\.[\w-]*\.[\w-]*")


class Login(Wire):
    credential: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]+$")] | None = None
    """A token, an API key or the bootstrap secret. Under open admin, none."""


class Standing(Wire):
    caller: Caller | None = None
    name: str | None = None
    refusal: str | None = None
    """Why there is no caller, if the browser has tried to be one."""
    renewable: bool = False
    open_admin: bool
    provider: str | None = None


@routes.get("/session", dependencies=OWN_PAGE)
async def get_session(
    request: Request, response: Response, cookies: TheCookies, plane: ThePlane, settings: TheSettings
) -> Standing:
    standing = Standing(open_admin=settings.open_admin, provider=urlsplit(settings.oidc_issuer or "").hostname)
    if session := cookies.read(request, Session):
        try:
            return standing.changed(caller=await plane.caller(session.token), name=session.name)
        except (Unauthenticated, Forbidden) as error:
            standing = standing.changed(refusal=str(error), renewable=bool(session.refresh_token))
    if refusal := cookies.read(request, Refusal):
        cookies.remove(request, response, Refusal)
        standing = standing.changed(refusal=refusal.why)
    return standing


@routes.post("/session", dependencies=OWN_PAGE, status_code=204)
async def sign_in(
    body: Login, request: Request, response: Response, cookies: TheCookies, plane: ThePlane, settings: TheSettings
) -> None:
    if body.credential is None:
        if not settings.open_admin:
            raise Unauthenticated("Open admin is off. Give a token, an API key or the bootstrap secret.")
        token = await plane.open_admin_token(request.headers.raw)
    elif (token := body.credential.removeprefix("Bearer ")).startswith(KEY_PREFIX) or _TOKEN.fullmatch(token):
        await plane.caller(token)
    else:
        try:
            token = await plane.admin_token(token)
        except Unauthenticated:
            raise Unauthenticated("That is not a token, an API key or the bootstrap secret.") from None
    cookies.write(request, response, Session(token=token))


@routes.put("/session", status_code=204)
async def renew_session(
    session: TheSession,
    request: Request,
    response: Response,
    cookies: TheCookies,
    plane: ThePlane,
    provider: TheProvider,
) -> None:
    """A provider's token often lasts only minutes."""
    if session.refresh_token is None:
        raise Unauthenticated("The session has ended.")
    renewed = await _session_from(await provider.refresh(session.refresh_token), plane)
    cookies.write(request, response, renewed.model_copy(update={"name": renewed.name or session.name}))


@routes.delete("/session", dependencies=OWN_PAGE, status_code=204)
async def sign_out(request: Request, response: Response, cookies: TheCookies) -> None:
    cookies.remove(request, response, Session)


class Link(Wire):
    url: str


@routes.post("/oidc", dependencies=OWN_PAGE)
async def leave_for_provider(
    request: Request,
    response: Response,
    cookies: TheCookies,
    provider: TheProvider,
    back_to: Annotated[str, Query(alias="backTo", pattern="^/ui/", max_length=1024)] = _HOME,
) -> Link:
    errand = Errand(state=secrets.token_urlsafe(), verifier=secrets.token_urlsafe(48), back_to=back_to)
    cookies.write(request, response, errand)
    return Link(url=await provider.link(errand, cookies.origin(request) + _CALLBACK))


@routes.get("/oidc/callback", dependencies=PUBLIC)
async def return_from_provider(
    request: Request, cookies: TheCookies, plane: ThePlane, provider: TheProvider
) -> Response:
    errand, answer = cookies.read(request, Errand), request.query_params
    response = RedirectResponse(errand.back_to if errand else _HOME, 303)
    try:
        if not (errand and secrets.compare_digest(answer.get("state", "").encode(), errand.state.encode())):
            raise Unauthenticated("That sign-in was not begun in this browser, or took too long. Try again.")
        cookies.remove(request, response, Errand)
        if "code" not in answer:
            why = answer.get("error_description") or answer.get("error", "it sent no code")
            raise Unauthenticated(f"The identity provider refused: {why}")
        grant = await provider.redeem(answer["code"], errand, cookies.origin(request) + _CALLBACK)
        cookies.write(request, response, await _session_from(grant, plane))
    except (DomainError, Misconfigured) as error:
        cookies.write(request, response, Refusal(why=str(error)[:1000]))
    return response


async def _session_from(grant: Grant, plane: Plane) -> Session:
    """Many providers make their access tokens opaque, or for another audience. Then it takes the ID token."""
    try:
        await plane.caller(token := grant.access_token)
    except (Unauthenticated, Forbidden):
        if grant.id_token is None:
            raise
        await plane.caller(token := grant.id_token)
    return Session(token=token, refresh_token=grant.refresh_token, name=grant.name)
