"""What the server tells an ASGI app about the connection that a request arrived on."""

from starlette.types import Scope


def origin_of(scope: Scope) -> str:
    """Return the `scheme://host` that the client used, for building links back to this server."""
    headers = dict(scope["headers"])
    secure = scope["scheme"] == "https" or headers.get(b"x-forwarded-proto") == b"https"
    return f"{'https' if secure else 'http'}://{headers.get(b'host', b'localhost').decode('latin-1')}"
