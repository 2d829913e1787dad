"""Keeps the console's per-browser state in encrypted cookies, so that any replica can serve any browser."""

import hashlib
import zlib
from base64 import urlsafe_b64encode
from datetime import UTC, datetime, timedelta
from typing import ClassVar, TypeVar

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel, Field, SecretStr, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from fnplane_core.clients.apikeys import SESSION_LIFETIME
from fnplane_core.clock import age
from fnplane_core.errors import Invalid
from fnplane_core.service.links import origin_of

# A browser drops a cookie over 4 KiB, and the token of a user in many groups is longer, so a value is split into parts.
_PART_CHARS = 3800
_MOST_PARTS = 4


class Sealed(BaseModel):
    """A value that is encrypted and given to the browser, and is accepted back until its `lifetime` has passed."""

    lifetime: ClassVar[timedelta]


class Download(Sealed):
    """A short-lived ticket in a download link. It replaces the session's proof, because a link cannot send a header."""

    lifetime = timedelta(minutes=1)

    session_id: str = Field(repr=False)
    path: str


class Cookie(Sealed):
    """An encrypted value that is stored in the cookie named by `cookie`."""

    cookie: ClassVar[str]


class Session(Cookie):
    """The state of a signed-in browser, including the user's credential."""

    cookie, lifetime = "session", SESSION_LIFETIME

    id: str = Field(repr=False)
    """The session's id in `apikeys`. Renewal keeps the id, so signing out invalidates every copy of the cookie."""
    proof: str = Field(repr=False)
    """The secret that the page which signed in must send in a header, along with the cookie."""
    token: str = Field(repr=False)
    refresh_token: str | None = Field(None, repr=False)
    name: str | None = None


class Errand(Cookie):
    """The state of a sign-in that is in progress at the identity provider."""

    cookie, lifetime = "errand", timedelta(minutes=10)

    state: str
    verifier: str = Field(repr=False)
    back_to: str
    proof: str = Field(repr=False)


S = TypeVar("S", bound=Sealed)
C = TypeVar("C", bound=Cookie)


class Cookies:
    """Encrypts values, and reads and writes them as cookies of up to four parts."""

    def __init__(self, secret: SecretStr, public_url: str | None) -> None:
        self._fernet = Fernet(urlsafe_b64encode(hashlib.sha256(secret.get_secret_value().encode()).digest()))
        self._public_url = public_url

    def origin(self, request: Request) -> str:
        """Return the console's origin as the browser sees it."""
        return self._public_url or origin_of(request.scope)

    def seal(self, value: Sealed) -> str:
        return self._fernet.encrypt(zlib.compress(value.model_dump_json().encode())).decode()

    def unseal(self, sealed: str, kind: type[S]) -> S | None:
        """Return the decrypted value, or None if the ciphertext is forged, expired or of another kind."""
        try:
            if age(datetime.fromtimestamp(self._fernet.extract_timestamp(sealed.encode()), UTC)) > kind.lifetime:
                return None
            return kind.model_validate_json(zlib.decompress(self._fernet.decrypt(sealed.encode())))
        except (InvalidToken, ValidationError):
            return None

    def read(self, request: Request, kind: type[C]) -> C | None:
        return self.unseal("".join(request.cookies.get(name, "") for name in _names(request, kind)), kind)

    def write(self, request: Request, response: Response, value: Cookie) -> None:
        sealed = self.seal(value)
        if len(sealed) > _PART_CHARS * _MOST_PARTS:
            raise Invalid("The credential is too long for a browser's cookies.")
        self._set(request, response, type(value), sealed)

    def remove(self, request: Request, response: Response, kind: type[Cookie]) -> None:
        self._set(request, response, kind, "")

    def _set(self, request: Request, response: Response, kind: type[Cookie], sealed: str) -> None:
        secure = self.origin(request).startswith("https:")
        for number, name in enumerate(_names(request, kind)):
            part = sealed[number * _PART_CHARS :][:_PART_CHARS]
            if part or name in request.cookies:
                seconds = int(kind.lifetime.total_seconds()) if part else 0
                response.set_cookie(name, part, seconds, path="/ui", secure=secure, httponly=True, samesite="strict")


def _names(request: Request, kind: type[Cookie]) -> list[str]:
    """Return the names of a cookie's parts.

    The names include the port, because all ports of a host share their cookies, and two consoles on one machine must
    not overwrite each other's sessions.
    """
    port = request.headers.get("host", "").rpartition(":")[2]
    prefix = f"fnplane{port if port.isascii() and port.isdigit() else ''}"
    return [f"{prefix}-{kind.cookie}-{number}" for number in range(_MOST_PARTS)]
