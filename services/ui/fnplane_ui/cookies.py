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

from fnplane_contracts.apikeys import SESSION_LIFETIME
from fnplane_contracts.errors import Invalid
from fnplane_core.clock import age
from fnplane_core.server.proxies import request_origin

# A browser drops a cookie over 4 KiB, and the token of a user in many groups is longer, so a value is split into parts.
_PART_CHARS = 3800
_MAX_PARTS = 4


class EncryptedState(BaseModel):
    """A value that is encrypted and given to the browser, and is accepted back until its `lifetime` has passed."""

    lifetime: ClassVar[timedelta]


class DownloadTicket(EncryptedState):
    """A short-lived, encrypted value in a download link, which proves that the console's own page created the link.

    The page's other requests prove their origin with a secret header. A download cannot, because a browser adds no
    custom header when it follows a link.
    """

    lifetime = timedelta(minutes=1)

    session_id: str = Field(repr=False)
    path: str


class CookieState(EncryptedState):
    """The base class of values that are stored, encrypted, in a browser cookie.

    Each subclass sets `cookie` to its cookie's name.
    """

    cookie: ClassVar[str]


class SessionCookie(CookieState):
    """The state of a signed-in browser, including the user's credential."""

    cookie, lifetime = "session", SESSION_LIFETIME

    id: str = Field(repr=False)
    """The id under which the `apikeys` service stores the session.

    A renewed cookie has the same id, so signing out invalidates every copy of the cookie, old or new.
    """
    proof: str = Field(repr=False)
    """A secret that a signed-in page must send in a header, in addition to the session cookie.

    Only the page that signed in is given the secret. The cookie holds an encrypted copy to compare with, so a stolen
    cookie is useless by itself. A download link carries a `DownloadTicket` instead of the secret.
    """
    token: str = Field(repr=False)
    refresh_token: str | None = Field(None, repr=False)
    name: str | None = None


class OidcLoginState(CookieState):
    """The state of a sign-in that is in progress at the identity provider."""

    cookie, lifetime = "errand", timedelta(minutes=10)

    state: str
    verifier: str = Field(repr=False)
    nonce: str | None = None
    """A random value that is sent to the identity provider, and that the provider's ID token must contain.

    It ties the token to this sign-in. It is absent if the sign-in was started by a console replica of release 0.1.0,
    which sent none.
    """
    back_to: str
    proof: str = Field(repr=False)


S = TypeVar("S", bound=EncryptedState)
C = TypeVar("C", bound=CookieState)


class CookieJar:
    """Encrypts values and stores them in the browser's cookies, and reads them back.

    A value that is too long for one cookie is split over up to four.
    """

    def __init__(self, secret: SecretStr, public_url: str | None) -> None:
        self._fernet = Fernet(urlsafe_b64encode(hashlib.sha256(secret.get_secret_value().encode()).digest()))
        self._public_url = public_url

    def origin(self, request: Request) -> str:
        """Return the console's origin as the browser sees it."""
        return self._public_url or request_origin(request.scope)

    def encrypt(self, value: EncryptedState) -> str:
        return self._fernet.encrypt(zlib.compress(value.model_dump_json().encode())).decode()

    def decrypt(self, ciphertext: str, kind: type[S]) -> S | None:
        """Decrypt `ciphertext`, and parse it as an instance of the class `kind`.

        Return None if the ciphertext is forged, has expired or does not hold such an instance.
        """
        try:
            if age(datetime.fromtimestamp(self._fernet.extract_timestamp(ciphertext.encode()), UTC)) > kind.lifetime:
                return None
            return kind.model_validate_json(zlib.decompress(self._fernet.decrypt(ciphertext.encode())))
        except (InvalidToken, ValidationError):
            return None

    def read(self, request: Request, kind: type[C]) -> C | None:
        return self.decrypt("".join(request.cookies.get(name, "") for name in _cookie_names(request, kind)), kind)

    def write(self, request: Request, response: Response, value: CookieState) -> None:
        ciphertext = self.encrypt(value)
        if len(ciphertext) > _PART_CHARS * _MAX_PARTS:
            raise Invalid("The credential is too long for a browser's cookies.")
        self._set(request, response, type(value), ciphertext)

    def remove(self, request: Request, response: Response, kind: type[CookieState]) -> None:
        self._set(request, response, kind, "")

    def _set(self, request: Request, response: Response, kind: type[CookieState], ciphertext: str) -> None:
        secure = self.origin(request).startswith("https:")
        for number, name in enumerate(_cookie_names(request, kind)):
            part = ciphertext[number * _PART_CHARS :][:_PART_CHARS]
            if part or name in request.cookies:
                seconds = int(kind.lifetime.total_seconds()) if part else 0
                response.set_cookie(name, part, seconds, path="/ui", secure=secure, httponly=True, samesite="strict")


def _cookie_names(request: Request, kind: type[CookieState]) -> list[str]:
    """Return the names of the cookies that together store one value.

    A value is split across several cookies because browsers limit their size. The names include the console's port
    number. Browsers share cookies between all ports of a host, so two consoles on one machine would otherwise overwrite
    each other's sessions.
    """
    port = request.headers.get("host", "").rpartition(":")[2]
    prefix = f"fnplane{port if port.isascii() and port.isdigit() else ''}"
    return [f"{prefix}-{kind.cookie}-{number}" for number in range(_MAX_PARTS)]
