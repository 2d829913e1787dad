"""A browser sends its cookies whoever wrote the request, so each request must show that our own page did."""

from typing import Annotated

from fastapi import Depends, Request

from fnplane_core.errors import Forbidden, Unauthenticated
from fnplane_core.service import Guard, part
from fnplane_ui.cookies import Cookies, Session

MARK = "fnplane-console"
"""A header. No form or link can add one, and another origin's script needs a permission that we never give."""


def require_own_page(request: Request, *, marked: bool = True) -> None:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_ours = site == "same-origin"
    else:  # Browsers send that header only over TLS and to loopback.
        hosts = (headers.get("host"), part(request, Cookies).origin(request).partition("://")[2])
        is_ours = "origin" not in headers or headers["origin"].partition("://")[2] in hosts
    if not is_ours or (marked and MARK not in headers):
        raise Forbidden("Only the console's own pages can ask this.")


def session_of(request: Request) -> Session:
    if session := part(request, Cookies).read(request, Session):
        return session
    raise Unauthenticated("You are not signed in.")


class OwnPage(Guard):
    async def admit(self, request: Request) -> None:
        require_own_page(request)


class SignedIn(Guard):
    async def admit(self, request: Request) -> Session:
        require_own_page(request)
        return session_of(request)


OWN_PAGE = [Depends(OwnPage())]
TheSession = Annotated[Session, Depends(SignedIn())]
