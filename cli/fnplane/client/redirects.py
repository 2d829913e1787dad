"""Decides how the client follows a function's redirects."""

from contextlib import suppress

import httpx2 as httpx

from fnplane.client.call_errors import call_failed

_MAX_REDIRECTS = 10
_FOLLOWED_STATUSES = (301, 302, 303, 307, 308)


def is_redirect(response: httpx.Response) -> bool:
    return 300 <= response.status_code < 400 and response.status_code != httpx.codes.NOT_MODIFIED


def next_request(response: httpx.Response, method: str, sent: list[tuple[str, str]]) -> tuple[str, str]:
    """Return the method and the function's path with which to follow a redirect, or raise `CallFailed`.

    Only a redirect within the function is followed, so the credential and the body never go anywhere else. `sent` holds
    the methods and paths that this call has already used.
    """
    status, location, path = response.status_code, response.headers.get("location"), _function_path(response)
    # A 301 says that the request has not run, so it is sent again whole. A GET would silently drop its body.
    method = "GET" if status in (302, 303) and method != "HEAD" else method
    if not location:
        problem = "gave no location"
    elif status not in _FOLLOWED_STATUSES:
        problem = f"points to {location}. That kind of redirect is not followed"
    elif path is None:
        problem = f"redirects to {location}, which is outside the function. It was not followed"
    elif (method, path) in sent:
        problem = f"redirects to {path} in a loop"
    elif len(sent) > _MAX_REDIRECTS:
        problem = f"has redirected more than {_MAX_REDIRECTS} times, last to {path}"
    else:
        return method, path
    raise call_failed(response, f"The function responded with {status} and {problem}.", response.content)


def _function_path(response: httpx.Response) -> str | None:
    """Return the function's path that a redirect leads to, or None if it leads elsewhere."""
    if path := response.headers.get("nvcf-redirect-path"):
        return str(path)
    with suppress(httpx.InvalidURL):  # A function that knows its public address may redirect to that.
        url = httpx.URL(response.headers.get("location", ""))
        if (url.scheme, url.netloc) == (response.url.scheme, response.url.netloc) and not url.path.startswith("/f/"):
            return url.raw_path.decode()
    return None
