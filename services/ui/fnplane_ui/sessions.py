"""The routes for signing in to and out of the console.

The user's credential is kept in an encrypted cookie, and is never returned to a page.
"""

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
    """A token, an API key or the bootstrap secret. Omit it to sign in under open admin."""


class Standing(Wire):
    caller: Caller | None = None
    """The signed-in user, if there is one."""
    name: str | None = None
    """The user's display name from the identity provider."""
    refusal: str | None = None
    """Why the API rejects the session's credential, if the browser has a session but no caller."""
    renewable: bool = False
    """Whether the rejected credential can be renewed with a refresh token."""
    open_admin: bool
    """Whether the console offers to sign in as an admin without a credential."""
    provider: str | None = None
    """The host name of the identity provider, if single sign-on is configured."""


@routes.get("/session", dependencies=OWN_PAGE)
async def get_session(request: Request, plane: ThePlane, settings: TheSettings) -> Standing:
    """Get who is signed in, and which ways of signing in are available."""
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
    """Sign in with a token, an API key or the bootstrap secret, or under open admin with none.

    The response sets the session cookie, and returns the session's proof in the `fnplane-console` header.
    """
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
    """Renew a single sign-on session with its refresh token, as a provider's tokens often last only minutes."""
    if session.refresh_token is None:
        raise Unauthenticated("The session has ended.")
    await plane.renew_session(session.id)  # Do this first, so that a failure does not waste a single-use refresh token.
    grant = await provider.refresh(session.refresh_token)
    renewed = {"token": await _token_of(grant, plane), "refresh_token": grant.refresh_token}
    cookies.write(request, response, session.model_copy(update=renewed | {"name": grant.name or session.name}))


@routes.delete("/session", dependencies=OWN_PAGE, status_code=204)
async def sign_out(request: Request, response: Response, cookies: TheCookies, plane: ThePlane) -> None:
    """End the session and remove its cookie. If ending it fails, the cookie is kept so that the user can try again."""
    await _end_session(request, plane)
    cookies.remove(request, response, Session)


class Link(Wire):
    url: str
    """The URL for the browser to open next."""


class WantedFile(Wire):
    path: Annotated[str, Field(pattern=DOWNLOAD, max_length=512)]
    """The console's path of the task result to download."""


@routes.post("/downloads")
async def link_to_download(body: WantedFile, session: TheSession, cookies: TheCookies) -> Link:
    """Create a link that downloads a task result. It works for one minute, and only with this session's cookie."""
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
    """Start a single sign-on, and get the identity provider's URL.

    The `fnplane-console` response header holds a proof, which the page must send to finish the sign-in.
    """
    proof = secrets.token_urlsafe()
    errand = Errand(state=secrets.token_urlsafe(), verifier=secrets.token_urlsafe(48), back_to=back_to, proof=proof)
    url = await provider.link(errand, cookies.origin(request) + _CALLBACK)
    await _end_session(request, plane)
    cookies.write(request, response, errand)
    response.headers[MARK] = proof
    return Link(url=url)


class ProviderAnswer(BaseModel):
    """The query parameters with which the identity provider redirected the browser back."""

    state: str = ""
    """The `state` value that the console sent to the provider."""
    code: str | None = None
    """The authorization code, if the sign-in succeeded."""
    error: str = "it sent no code"
    """The provider's error code, if the sign-in failed."""
    error_description: str | None = None
    """The provider's description of the error."""


@routes.post("/oidc/callback", dependencies=OWN_PAGE)
async def return_from_provider(
    answer: ProviderAnswer,
    request: Request,
    response: Response,
    cookies: TheCookies,
    plane: ThePlane,
    provider: TheProvider,
) -> Link:
    """Finish a single sign-on for the page that started it, and get the URL to return to.

    The cookie and the state alone do not identify that page, because a server on another port of the host could plant
    both. So the provider's redirect only loads the page, which then posts the provider's response with its proof.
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
    """Start a session, and put its cookie and its proof header in the response."""
    session = Session(id=await plane.start_session(token), proof=secrets.token_urlsafe(), token=token, **granted)
    cookies.write(request, response, session)
    response.headers[MARK] = session.proof


async def _end_session(request: Request, plane: Plane) -> None:
    """End the browser's session, if it has one.

    A new sign-in also calls this, because nobody could end the old session once its cookie is replaced.
    """
    if session := proven_session(request):
        await plane.end_session(session.id)


async def _is_live(session: Session, plane: Plane) -> bool:
    try:
        await plane.check_session(session.id)
    except Unauthenticated:
        return False
    return True


async def _token_of(grant: Grant, plane: Plane) -> str:
    """Return the access token if the API accepts it, and otherwise the ID token.

    Many providers issue access tokens that are opaque or meant for another audience.
    """
    try:
        await plane.caller(token := grant.access_token)
    except (Unauthenticated, Forbidden):
        if grant.id_token is None:
            raise
        await plane.caller(token := grant.id_token)
    return token
