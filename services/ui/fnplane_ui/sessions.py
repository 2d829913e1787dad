"""Signing in and out. The credential goes into a sealed cookie, and no page ever gets it."""

import re
import secrets
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field, StringConstraints

from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import provided, router
from fnplane_core.service.caller_routes import Caller
from fnplane_core.wire import Wire
from fnplane_ui.cookies import Cookies, Download, Errand, Session
from fnplane_ui.guards import MARK, OWN_PAGE, TICKET, TheSession, has_proof, proven_session
from fnplane_ui.oidc import Grant, Provider
from fnplane_ui.plane import Plane
from fnplane_ui.relay import DOWNLOAD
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
async def get_session(request: Request, plane: ThePlane, settings: TheSettings) -> Standing:
    standing = Standing(open_admin=settings.open_admin, provider=urlsplit(settings.oidc_issuer or "").hostname)
    if (session := proven_session(request)) and await _is_live(session, plane):
        try:
            return standing.changed(caller=await plane.caller(session.token), name=session.name)
        except (Unauthenticated, Forbidden) as error:
            standing = standing.changed(refusal=str(error), renewable=bool(session.refresh_token))
    return standing


@routes.post("/session", dependencies=OWN_PAGE, status_code=204)
async def sign_in(
    body: Login, request: Request, response: Response, cookies: TheCookies, plane: ThePlane, settings: TheSettings
) -> None:
    if body.credential is None:
        if not settings.open_admin:
            raise Unauthenticated("Open admin is off. Give a token, an API key or the bootstrap secret.")
        token = await plane.open_admin_token(request.scope)
    elif (token := body.credential.removeprefix("Bearer ")).startswith(KEY_PREFIX) or _TOKEN.fullmatch(token):
        await plane.caller(token)
    else:
        try:
            token = await plane.admin_token(token)
        except Unauthenticated:
            raise Unauthenticated("That is not a token, an API key or the bootstrap secret.") from None
    await _end_session(request, plane)
    await _start_session(request, response, cookies, plane, token)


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
    await plane.renew_session(session.id)  # First, as a failure would waste a refresh token that is good only once.
    grant = await provider.refresh(session.refresh_token)
    renewed = {"token": await _token_of(grant, plane), "refresh_token": grant.refresh_token}
    cookies.write(request, response, session.model_copy(update=renewed | {"name": grant.name or session.name}))


@routes.delete("/session", dependencies=OWN_PAGE, status_code=204)
async def sign_out(request: Request, response: Response, cookies: TheCookies, plane: ThePlane) -> None:
    """If the session cannot be ended, the cookie stays, so that its user can try again."""
    await _end_session(request, plane)
    cookies.remove(request, response, Session)


class Link(Wire):
    url: str


class WantedFile(Wire):
    path: Annotated[str, Field(pattern=DOWNLOAD, max_length=512)]


@routes.post("/downloads")
async def link_to_download(body: WantedFile, session: TheSession, cookies: TheCookies) -> Link:
    """A link that works for a minute, with this session's cookie."""
    return Link(url=f"{body.path}?{TICKET}={cookies.seal(Download(session_id=session.id, path=body.path))}")


@routes.post("/oidc", dependencies=OWN_PAGE)
async def leave_for_provider(
    request: Request,
    response: Response,
    cookies: TheCookies,
    plane: ThePlane,
    provider: TheProvider,
    back_to: Annotated[str, Query(alias="backTo", pattern="^/ui/", max_length=1024)] = _HOME,
) -> Link:
    """Begin a sign-in at the provider. The page gets a proof, which it needs to finish it."""
    proof = secrets.token_urlsafe()
    errand = Errand(state=secrets.token_urlsafe(), verifier=secrets.token_urlsafe(48), back_to=back_to, proof=proof)
    url = await provider.link(errand, cookies.origin(request) + _CALLBACK)
    await _end_session(request, plane)
    cookies.write(request, response, errand)
    response.headers[MARK] = proof
    return Link(url=url)


class ProviderAnswer(BaseModel):
    """The query with which the provider sent the browser back."""

    state: str = ""
    code: str | None = None
    error: str = "it sent no code"
    error_description: str | None = None


@routes.post("/oidc/callback", dependencies=OWN_PAGE)
async def return_from_provider(
    answer: ProviderAnswer,
    request: Request,
    response: Response,
    cookies: TheCookies,
    plane: ThePlane,
    provider: TheProvider,
) -> Link:
    """Finish a sign-in for the page that began it, and say where it goes next.

    The cookie and the state do not show which page that was, as a server on another port of the host can plant both.
    So the provider's redirect only loads the page, which posts the answer with its proof.
    """
    errand = cookies.read(request, Errand)
    if not (errand and has_proof(request, errand.proof) and answer.state == errand.state):
        raise Unauthenticated("That sign-in was not begun in this browser, or took too long. Try again.")
    if answer.code is None:
        raise Unauthenticated(f"The identity provider refused: {(answer.error_description or answer.error)[:1000]}")
    grant = await provider.redeem(answer.code, errand, cookies.origin(request) + _CALLBACK)
    token = await _token_of(grant, plane)
    await _start_session(request, response, cookies, plane, token, refresh_token=grant.refresh_token, name=grant.name)
    cookies.remove(request, response, Errand)
    return Link(url=errand.back_to)


async def _start_session(
    request: Request, response: Response, cookies: Cookies, plane: Plane, token: str, **granted: str | None
) -> None:
    """Give the browser a new session's cookie, and its page the proof."""
    session = Session(id=await plane.start_session(token), proof=secrets.token_urlsafe(), token=token, **granted)
    cookies.write(request, response, session)
    response.headers[MARK] = session.proof


async def _end_session(request: Request, plane: Plane) -> None:
    """End the browser's session, if it has one. A new sign-in does so too, as nobody could sign that one out later."""
    if session := proven_session(request):
        await plane.end_session(session.id)


async def _is_live(session: Session, plane: Plane) -> bool:
    try:
        await plane.check_session(session.id)
    except Unauthenticated:
        return False
    return True


async def _token_of(grant: Grant, plane: Plane) -> str:
    """Many providers make their access tokens opaque, or for another audience. Then it takes the ID token."""
    try:
        await plane.caller(token := grant.access_token)
    except (Unauthenticated, Forbidden):
        if grant.id_token is None:
            raise
        await plane.caller(token := grant.id_token)
    return token
