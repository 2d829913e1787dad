"""The routes for signing in to and out of the console.

The user's credential is kept in an encrypted cookie, and is never returned to a page.
"""

import re
import secrets
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field, StringConstraints

from fnplane_contracts.accounts import CallerIdentity
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Forbidden, Unauthenticated
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import provided, router
from fnplane_ui.control_plane import ControlPlaneApi
from fnplane_ui.cookies import CookieJar, DownloadTicket, OidcLoginState, SessionCookie
from fnplane_ui.guards import PROOF_HEADER, SAME_ORIGIN, TICKET_PARAMETER, CurrentSession, has_proof, proven_session
from fnplane_ui.oidc import OidcProvider, OidcTokens
from fnplane_ui.proxy import DOWNLOAD_PATH
from fnplane_ui.settings import Settings

routes = router("/ui")

CookieJarDep = Annotated[CookieJar, provided(CookieJar)]
ControlPlaneDep = Annotated[ControlPlaneApi, provided(ControlPlaneApi)]
OidcProviderDep = Annotated[OidcProvider, provided(OidcProvider)]
SettingsDep = Annotated[Settings, provided(Settings)]

_HOME, _CALLBACK = "/ui/", "/ui/oidc/callback"
_JWT = re.compile(r"eyJ[\w-]*\.[\w-]*\.[\w-]*")


class SignInRequest(ApiModel):
    """A request to sign in to the console."""

    credential: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]+$")] | None = None
    """A token, an API key or the bootstrap secret (the secret that is exchanged for an admin token).

    Omit it to sign in as an admin on a control plane that needs no credential for that (open admin).
    """


class SessionStatus(ApiModel):
    """Who is signed in, and which ways of signing in are available."""

    caller: CallerIdentity | None = None
    """The signed-in user, if there is one."""
    name: str | None = None
    """The user's display name from the identity provider."""
    refusal: str | None = None
    """Why the API rejects the credential in the browser's session. It is set only when `caller` is absent."""
    renewable: bool = False
    """Whether a session whose credential the API rejects has a refresh token with which to get a new one.

    It is False in every other case, including while the API accepts the credential.
    """
    open_admin: bool
    """Whether the console offers to sign in as an admin without a credential."""
    provider: str | None = None
    """The host name of the identity provider, if single sign-on is configured."""


@routes.get("/session", dependencies=SAME_ORIGIN)
async def get_session(request: Request, control_plane: ControlPlaneDep, settings: SettingsDep) -> SessionStatus:
    """Get who is signed in, and which ways of signing in are available."""
    status = SessionStatus(open_admin=settings.open_admin, provider=urlsplit(settings.oidc_issuer or "").hostname)
    if (session := proven_session(request)) and await _is_live(session, control_plane):
        try:
            return status.changed(caller=await control_plane.get_caller(session.token), name=session.name)
        except (Unauthenticated, Forbidden) as error:
            status = status.changed(refusal=str(error), renewable=bool(session.refresh_token))
    return status


@routes.post("/session", dependencies=SAME_ORIGIN, status_code=204)
async def sign_in(
    body: SignInRequest,
    request: Request,
    response: Response,
    cookies: CookieJarDep,
    control_plane: ControlPlaneDep,
    settings: SettingsDep,
) -> None:
    """Sign in with a token, an API key, the bootstrap secret or, in open admin mode, nothing.

    The response sets the session cookie, and returns a secret in the `fnplane-console` header. Later requests must send
    both the cookie and that header.
    """
    if body.credential is None:
        if not settings.open_admin:
            raise Unauthenticated("Open admin is off. Give a token, an API key or the bootstrap secret.")
        token = await control_plane.open_admin_token(request.scope)
    elif (token := body.credential.removeprefix("Bearer ")).startswith(KEY_PREFIX) or _JWT.fullmatch(token):
        await control_plane.get_caller(token)
    else:
        try:
            token = await control_plane.admin_token(token)
        except Unauthenticated:
            raise Unauthenticated("That is not a token, an API key or the bootstrap secret.") from None
    await _end_session(request, control_plane)
    await _start_session(request, response, cookies, control_plane, token)


@routes.put("/session", status_code=204)
async def renew_session(
    session: CurrentSession,
    request: Request,
    response: Response,
    cookies: CookieJarDep,
    control_plane: ControlPlaneDep,
    provider: OidcProviderDep,
) -> None:
    """Renew a single sign-on session with its refresh token.

    This is needed because an identity provider's tokens often last only minutes.
    """
    if session.refresh_token is None:
        raise Unauthenticated("The session has ended.")
    await control_plane.renew_session(
        session.id
    )  # Do this first, so that a failure does not waste a single-use refresh token.
    tokens = await provider.refresh(session.refresh_token)
    renewed = {"token": await _accepted_token(tokens, control_plane), "refresh_token": tokens.refresh_token}
    cookies.write(request, response, session.model_copy(update=renewed | {"name": tokens.name or session.name}))


@routes.delete("/session", dependencies=SAME_ORIGIN, status_code=204)
async def sign_out(request: Request, response: Response, cookies: CookieJarDep, control_plane: ControlPlaneDep) -> None:
    """End the session and remove its cookie. If ending it fails, the cookie is kept so that the user can try again."""
    await _end_session(request, control_plane)
    cookies.remove(request, response, SessionCookie)


class UrlResponse(ApiModel):
    """A response that sends the browser to a URL."""

    url: str
    """The URL for the browser to open next."""


class DownloadRequest(ApiModel):
    """A request for a link that downloads an archive of a task's output files."""

    path: Annotated[str, Field(pattern=DOWNLOAD_PATH, max_length=512)]
    """The task result's download path, starting with `/ui/api`."""


@routes.post("/downloads")
async def link_to_download(body: DownloadRequest, session: CurrentSession, cookies: CookieJarDep) -> UrlResponse:
    """Create a link that downloads a task result. It works for one minute, and only with this session's cookie."""
    return UrlResponse(
        url=f"{body.path}?{TICKET_PARAMETER}={cookies.encrypt(DownloadTicket(session_id=session.id, path=body.path))}"
    )


@routes.post("/oidc", dependencies=SAME_ORIGIN)
async def leave_for_provider(
    request: Request,
    response: Response,
    cookies: CookieJarDep,
    control_plane: ControlPlaneDep,
    provider: OidcProviderDep,
    back_to: Annotated[str, Query(alias="backTo", pattern="^/ui/", max_length=1024)] = _HOME,
) -> UrlResponse:
    """Start a single sign-on, and get the identity provider's URL.

    This ends the browser's current session, if it has one. The `fnplane-console` response header holds a secret. The
    page must send that secret in the same header to finish the sign-in.
    """
    proof = secrets.token_urlsafe()
    login_state = OidcLoginState(
        state=secrets.token_urlsafe(),
        verifier=secrets.token_urlsafe(48),
        nonce=secrets.token_urlsafe(),
        back_to=back_to,
        proof=proof,
    )
    url = await provider.authorization_url(login_state, cookies.origin(request) + _CALLBACK)
    await _end_session(request, control_plane)
    cookies.write(request, response, login_state)
    response.headers[PROOF_HEADER] = proof
    return UrlResponse(url=url)


class OidcCallback(BaseModel):
    """The query parameters with which the identity provider redirected the browser back."""

    state: str = ""
    """The `state` value that the console sent to the provider."""
    code: str | None = None
    """The authorization code, if the sign-in succeeded."""
    error: str = "it sent no code"
    """The provider's error code, if the sign-in failed."""
    error_description: str | None = None
    """The identity provider's description of why the sign-in failed."""


@routes.post("/oidc/callback", dependencies=SAME_ORIGIN)
async def return_from_provider(
    callback: OidcCallback,
    request: Request,
    response: Response,
    cookies: CookieJarDep,
    control_plane: ControlPlaneDep,
    provider: OidcProviderDep,
) -> UrlResponse:
    """Finish a single sign-on for the page that started it, and get the URL to return to.

    The identity provider redirects the browser to the console's page, which then posts the provider's response here.
    The page got a secret when it started the sign-in, and must send that secret in the `fnplane-console` header.
    Checking only the sign-in's cookie and OAuth `state` parameter would be unsafe. Browsers share cookies between
    ports, so a server on another port of the same host could supply its own cookie and a matching `state`.
    """
    login_state = cookies.read(request, OidcLoginState)
    if not (login_state and has_proof(request, login_state.proof) and callback.state == login_state.state):
        raise Unauthenticated("That sign-in was not begun in this browser, or took too long. Try again.")
    if callback.code is None:
        raise Unauthenticated(f"The identity provider refused: {(callback.error_description or callback.error)[:1000]}")
    tokens = await provider.exchange_code(callback.code, login_state, cookies.origin(request) + _CALLBACK)
    token = await _accepted_token(tokens, control_plane)
    await _start_session(
        request, response, cookies, control_plane, token, refresh_token=tokens.refresh_token, name=tokens.name
    )
    cookies.remove(request, response, OidcLoginState)
    return UrlResponse(url=login_state.back_to)


async def _start_session(
    request: Request,
    response: Response,
    cookies: CookieJar,
    control_plane: ControlPlaneApi,
    token: str,
    **granted: str | None,
) -> None:
    """Start a console session, and give the browser a session cookie and a secret.

    The page must send that secret in a header whenever it uses the cookie.
    """
    session = SessionCookie(
        id=await control_plane.start_session(token), proof=secrets.token_urlsafe(), token=token, **granted
    )
    cookies.write(request, response, session)
    response.headers[PROOF_HEADER] = session.proof


async def _end_session(request: Request, control_plane: ControlPlaneApi) -> None:
    """End the browser's console session, if the request has the session's cookie and its secret.

    The secret is a value that the page received at sign-in, and sends in a header. This runs on sign-out, and also on a
    new sign-in. A sign-in overwrites the old session's cookie, after which the user could no longer end that session.
    """
    if session := proven_session(request):
        await control_plane.end_session(session.id)


async def _is_live(session: SessionCookie, control_plane: ControlPlaneApi) -> bool:
    try:
        await control_plane.check_session(session.id)
    except Unauthenticated:
        return False
    return True


async def _accepted_token(tokens: OidcTokens, control_plane: ControlPlaneApi) -> str:
    """Return the provider's access token if the control plane's API accepts it, and otherwise the ID token.

    Many identity providers issue access tokens that are opaque or meant for another audience, which the API rejects.
    """
    try:
        await control_plane.get_caller(token := tokens.access_token)
    except (Unauthenticated, Forbidden):
        if tokens.id_token is None:
            raise
        await control_plane.get_caller(token := tokens.id_token)
    return token
