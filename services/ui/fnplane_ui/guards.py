"""Protects the console against cross-site request forgery and stolen cookies.

A browser attaches its cookies no matter which page made a request, so each request must show that it came from the
console's own page. A browser also sends cookies to every port of a host, where another user's server could collect
them. So a session cookie is accepted only together with a secret, the proof. The page keeps the proof in
`localStorage`, which is private to one origin, including its port.
"""

import secrets
from typing import Annotated

from fastapi import Depends, Request

from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.service import Guard, part
from fnplane_ui.cookies import Cookies, Download, Session
from fnplane_ui.plane import Plane

MARK = "fnplane-console"
"""The header that carries the session's proof, both in requests and in the response to a sign-in.

A form or a link cannot add a header, and a script from another origin would need a CORS permission that the console
never grants.
"""
TICKET = "ticket"
"""The query parameter that holds an encrypted `DownloadTicket`."""


def require_own_page(request: Request, *, marked: bool = True) -> None:
    """Raise Forbidden unless the request comes from the console's origin and, if required, has the proof header."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_ours = site == "same-origin"
    else:  # Browsers send Sec-Fetch-Site only over TLS and to loopback.
        hosts = (headers.get("host"), part(request, Cookies).origin(request).partition("://")[2])
        is_ours = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not is_ours or (marked and MARK not in headers):
        raise Forbidden("Only the console's own pages can ask this.")


def has_proof(request: Request, proof: str) -> bool:
    return secrets.compare_digest(request.headers.get(MARK, "").encode(), proof.encode())


def proven_session(request: Request) -> Session | None:
    """Return the session in the cookie if the request also has its proof, or None. The session may have ended."""
    session = part(request, Cookies).read(request, Session)
    return session if session and has_proof(request, session.proof) else None


async def session_of(request: Request) -> Session:
    """Return the live session of a same-origin request that has the session's proof, or raise an error."""
    require_own_page(request)
    return await _live(request, proven_session(request))


async def session_of_link(request: Request) -> Session:
    """Return the live session of a download link, which has a ticket for its path in place of the proof header."""
    require_own_page(request, marked=False)
    cookies = part(request, Cookies)
    session, ticket = cookies.read(request, Session), cookies.unseal(request.query_params.get(TICKET, ""), Download)
    is_proven = session and ticket == Download(session_id=session.id, path=request.scope["path"])
    return await _live(request, session if is_proven else None)


async def _live(request: Request, session: Session | None) -> Session:
    if session is None:
        raise Unauthenticated("You are not signed in.")
    await part(request, Plane).check_session(session.id)
    return session


class OwnPage(Guard):
    """Admits any request from the console's own page, signed in or not."""

    async def admit(self, request: Request) -> None:
        require_own_page(request)


class SignedIn(Guard):
    """Admits a request from a signed-in page, and returns its session."""

    async def admit(self, request: Request) -> Session:
        return await session_of(request)


OWN_PAGE = [Depends(OwnPage())]
TheSession = Annotated[Session, Depends(SignedIn())]
