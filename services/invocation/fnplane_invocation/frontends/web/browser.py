"""Lets a browser call a function on the function's own host, with a cookie in place of `Authorization`.

A sign-in link has a delegated token in its fragment, which no server or log sees. fnplane's page at that link exchanges
the token for a cookie that scripts cannot read, and that is removed from each call before the function gets it.
"""

from base64 import b64encode
from hashlib import sha256

from starlette.responses import HTMLResponse, Response

from fnplane_contracts.errors import Forbidden, Unauthenticated
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.proxies import public_host
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.cookies import find_cookie

_SCRIPT = """
const link = new URLSearchParams(location.hash.slice(1));
const next = new URL(link.get("next") || "/", location.origin);
history.replaceState(null, "", location.pathname);
fetch(location.pathname, {method: "POST", headers: {Authorization: "Bearer " + link.get("token")}})
  .then(async (response) => {
    if (!response.ok) throw new Error((await response.json()).detail);
    location.replace(next.origin === location.origin ? next : "/");
  })
  .catch((error) => { document.querySelector("p").textContent = `You are not signed in. ${error.message}`; });
"""
_PAGE = f"<!doctype html><html lang=en><title>fnplane</title><p role=status>Signing in.</p><script>{_SCRIPT}</script>"
_SCRIPT_HASH = b64encode(sha256(_SCRIPT.encode()).digest()).decode()
_NO_STORE = {"cache-control": "no-store"}
_PAGE_HEADERS = _NO_STORE | {
    "content-security-policy": (
        f"default-src 'none'; script-src 'sha256-{_SCRIPT_HASH}'; connect-src 'self'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",  # The function's own pages share this origin.
}
_SAFE_METHODS = ("GET", "HEAD")


def is_navigation(context: RequestContext) -> bool:
    return context.headers.get(b"sec-fetch-mode") == b"navigate"


def authenticate_by_cookie(context: RequestContext) -> bool:
    """Make the token in a browser's cookie the request's credential, and return whether it has that cookie.

    A browser adds the cookie whichever page made the request, so this raises `Forbidden` for another origin's page.
    """
    if not (token := find_cookie(context.scope["headers"], _cookie_name(context).encode())):
        return False
    if not _is_users_own_request(context):
        raise Forbidden("A page of another origin must send the header 'Authorization: Bearer ...'.")
    if b"service-worker" in context.headers:  # It would see the token in the next sign-in link.
        raise Forbidden("A function cannot install a service worker.")
    context.headers[b"authorization"] = b"Bearer " + token
    return True


def sign_in_advice(error: Unauthenticated) -> Unauthenticated:
    return Unauthenticated(f"{error} To use a function in a browser, run: fnplane open NAME")


def sign_in_page(context: RequestContext) -> Response:
    # Another site could otherwise sign its visitors in under its own account.
    if context.headers.get(b"sec-fetch-site", b"none") != b"none":
        raise Forbidden("Another page cannot sign you in. If you trust the link, paste it into the address bar.")
    return HTMLResponse(_PAGE, headers=_PAGE_HEADERS)


def signed_in(context: RequestContext, caller: Principal, now: float) -> Response:
    """Return the response that stores the request's token in a cookie, until the token expires."""
    if not _is_users_own_request(context):
        raise Forbidden("Another page cannot sign you in.")
    if not caller.client_id:
        raise Forbidden("A browser signs in with a delegated token, and not with an API key: run `fnplane open`.")
    token = parse_bearer(context.headers[b"authorization"].decode("latin-1"))
    response, is_secure = Response(status_code=204, headers=_NO_STORE), context.scope["scheme"] == "https"
    response.set_cookie(_cookie_name(context), token, int(caller.expires_at - now), secure=is_secure, httponly=True)
    return response


def _cookie_name(context: RequestContext) -> str:
    """Return the cookie's name. Its prefix under TLS keeps a page on a sibling host from setting the cookie."""
    return "__Host-fnplane-token" if context.scope["scheme"] == "https" else "fnplane-token"


def _is_users_own_request(context: RequestContext) -> bool:
    """Return whether a request comes from the function's own page, or opens the function in a tab."""
    headers, is_safe = context.headers, context.scope["method"] in _SAFE_METHODS
    if site := headers.get(b"sec-fetch-site"):
        return site in (b"same-origin", b"none") or (is_safe and headers.get(b"sec-fetch-dest") == b"document")
    # Browsers send no Sec-Fetch-Site over plain HTTP, or for a WebSocket.
    if origin := headers.get(b"origin"):
        host = headers[b"host"]
        if UPGRADE in context.scope:  # In any other request, a page could have set X-Forwarded-Host itself.
            host = public_host(context.scope, host)
        return origin == b"%b://%b" % (context.scope["scheme"].encode(), host)
    return is_safe
