"""A browser sends its cookies whoever wrote the request, so each request must show that our own page did.

It also sends them to every port of the host, where another user's server can collect them. So a session's cookie counts
only with its proof, which the page keeps in `localStorage`. That belongs to one origin, port included.
"""

import secrets
from typing import Annotated

from fastapi import Depends, Request

from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.service import Guard, part
from fnplane_ui.cookies import Cookies, Download, Session
from fnplane_ui.plane import Plane

MARK = "fnplane-console"
"""A header. No form or link can add one, and another origin's script needs a permission that we never give.

Its value is the session's proof, which the answer to a sign-in gives in the same header.
"""
TICKET = "ticket"
"""The query parameter that holds a sealed `Download`."""


def require_own_page(request: Request, *, marked: bool = True) -> None:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_ours = site == "same-origin"
    else:  # Browsers send that header only over TLS and to loopback.
        hosts = (headers.get("host"), part(request, Cookies).origin(request).partition("://")[2])
        is_ours = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not is_ours or (marked and MARK not in headers):
        raise Forbidden("Only the console's own pages can ask this.")


def has_proof(request: Request, proof: str) -> bool:
    return secrets.compare_digest(request.headers.get(MARK, "").encode(), proof.encode())


def proven_session(request: Request) -> Session | None:
    """Return what the cookie holds, if the request has its proof. The session may have ended."""
    session = part(request, Cookies).read(request, Session)
    return session if session and has_proof(request, session.proof) else None


async def session_of(request: Request) -> Session:
    require_own_page(request)
    return await _live(request, proven_session(request))


async def session_of_link(request: Request) -> Session:
    """As `session_of`, for a request whose proof is a ticket for its path."""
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
    async def admit(self, request: Request) -> None:
        require_own_page(request)


class SignedIn(Guard):
    async def admit(self, request: Request) -> Session:
        return await session_of(request)


OWN_PAGE = [Depends(OwnPage())]
TheSession = Annotated[Session, Depends(SignedIn())]
