"""Protects the console against cross-site request forgery and stolen cookies.

A browser attaches its cookies no matter which page made a request, so each request must show that it came from the
console's own page.

A browser also sends cookies to every port of a host, where another user's server could collect them. So a request needs
a second secret, called the proof, as well as the session cookie. The page keeps the proof in `localStorage`, which
pages on other ports cannot read. A download link carries a ticket in its URL instead of the proof.
"""

import secrets
from typing import Annotated

from fastapi import Depends, Request

from fnplane_contracts.errors import Forbidden, Unauthenticated
from fnplane_core.service import Guard, get_component
from fnplane_ui.control_plane import ControlPlaneApi
from fnplane_ui.cookies import CookieJar, DownloadTicket, SessionCookie

PROOF_HEADER = "fnplane-console"
"""The header that carries the session's proof: a secret that a page must send along with the cookie.

The response to a sign-in gives the proof to the page in the same header. Another site cannot send this header: a form
or a link cannot add headers, and a script would need a CORS permission that the console never grants.
"""
TICKET_PARAMETER = "ticket"
"""The name of the query parameter that authorizes a download link. It holds an encrypted `DownloadTicket`."""


def require_same_origin(request: Request, *, needs_header: bool = True) -> None:
    """Raise Forbidden if the request's headers show that it comes from a page on another origin.

    A request that has neither `Sec-Fetch-Site` nor `Origin` passes that test. With `needs_header`, the request must
    also have the `fnplane-console` header, which other sites cannot send. The header's value is not checked here.
    """
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_same_origin = site == "same-origin"
    else:  # Browsers send Sec-Fetch-Site only over TLS and to loopback.
        hosts = (headers.get("host"), get_component(request, CookieJar).origin(request).partition("://")[2])
        is_same_origin = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not is_same_origin or (needs_header and PROOF_HEADER not in headers):
        raise Forbidden("Only the console's own pages can ask this.")


def has_proof(request: Request, proof: str) -> bool:
    """Return whether the request's `fnplane-console` header holds the secret `proof`, comparing in constant time."""
    return secrets.compare_digest(request.headers.get(PROOF_HEADER, "").encode(), proof.encode())


def proven_session(request: Request) -> SessionCookie | None:
    """Return the console session in the request's cookie, if the request also has that session's secret.

    The secret must be in the `fnplane-console` header. Return None if the cookie or the secret is missing or wrong.
    This function does not check whether the session has ended.
    """
    session = get_component(request, CookieJar).read(request, SessionCookie)
    return session if session and has_proof(request, session.proof) else None


async def require_session(request: Request) -> SessionCookie:
    """Return the request's session, or raise an error if the request is not from a signed-in console page.

    The request must come from the console's origin, and have the cookie of a session that has not ended. It must also
    have a header with the secret that the page received at sign-in.
    """
    require_same_origin(request)
    return await _require_live(request, proven_session(request))


async def require_download_session(request: Request) -> SessionCookie:
    """Authenticate a browser that follows a download link, and return its console session, or raise an error.

    Other requests send a secret header along with the session cookie, but a link cannot add a header. Instead, the
    link's query string must hold an encrypted ticket that names this session and this URL path. The session must not
    have ended.
    """
    require_same_origin(request, needs_header=False)
    cookies = get_component(request, CookieJar)
    session = cookies.read(request, SessionCookie)
    ticket = cookies.decrypt(request.query_params.get(TICKET_PARAMETER, ""), DownloadTicket)
    is_proven = session and ticket == DownloadTicket(session_id=session.id, path=request.scope["path"])
    return await _require_live(request, session if is_proven else None)


async def _require_live(request: Request, session: SessionCookie | None) -> SessionCookie:
    if session is None:
        raise Unauthenticated("You are not signed in.")
    await get_component(request, ControlPlaneApi).check_session(session.id)
    return session


class SameOriginGuard(Guard):
    """Admits any request from the console's own page, signed in or not."""

    needs_credential = False

    async def admit(self, request: Request) -> None:
        require_same_origin(request)


class SessionGuard(Guard):
    """Admits a request from a signed-in page, and returns its session."""

    async def admit(self, request: Request) -> SessionCookie:
        return await require_session(request)


SAME_ORIGIN = [Depends(SameOriginGuard())]
CurrentSession = Annotated[SessionCookie, Depends(SessionGuard())]
