"""Links that lead back here."""

from starlette.types import Scope


def origin_of(scope: Scope) -> str:
    """The scheme and host by which a request reached us."""
    headers = dict(scope["headers"])
    secure = scope["scheme"] == "https" or headers.get(b"x-forwarded-proto") == b"https"
    return f"{'https' if secure else 'http'}://{headers.get(b'host', b'localhost').decode('latin-1')}"
