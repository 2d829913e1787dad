"""What the console remembers of a browser is sealed in that browser's cookies, so any replica can serve it."""

import hashlib
import zlib
from base64 import urlsafe_b64encode
from datetime import timedelta
from typing import ClassVar, Literal, TypeVar

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel, Field, SecretStr, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from fnplane_core.errors import Invalid
from fnplane_core.service.links import origin_of

_PART_CHARS = 3800  # A browser drops a cookie of over 4 KiB, and the token of someone in many groups is longer.
_MOST_PARTS = 4


class Sealed(BaseModel):
    cookie: ClassVar[str]
    lifetime: ClassVar[timedelta]
    same_site: ClassVar[Literal["strict", "lax"]]


class Session(Sealed):
    cookie, lifetime, same_site = "session", timedelta(hours=12), "strict"

    token: str = Field(repr=False)
    refresh_token: str | None = Field(None, repr=False)
    name: str | None = None


class Errand(Sealed):
    """A visit to the identity provider, from whose site the browser must bring this back."""

    cookie, lifetime, same_site = "errand", timedelta(minutes=10), "lax"

    state: str
    verifier: str = Field(repr=False)
    back_to: str


class Refusal(Sealed):
    """Why such a visit failed. In a URL, anyone could put words of theirs on the login page."""

    cookie, lifetime, same_site = "refusal", timedelta(minutes=1), "strict"

    why: str


S = TypeVar("S", bound=Sealed)


class Cookies:
    def __init__(self, secret: SecretStr, public_url: str | None) -> None:
        self._fernet = Fernet(urlsafe_b64encode(hashlib.sha256(secret.get_secret_value().encode()).digest()))
        self._public_url = public_url

    def origin(self, request: Request) -> str:
        """The console's, as the browser has it."""
        return self._public_url or origin_of(request.scope)

    def read(self, request: Request, kind: type[S]) -> S | None:
        sealed = "".join(request.cookies.get(name, "") for name in _names(request, kind))
        try:
            opened = self._fernet.decrypt(sealed.encode(), int(kind.lifetime.total_seconds()))
            return kind.model_validate_json(zlib.decompress(opened))
        except (InvalidToken, ValidationError):
            return None

    def write(self, request: Request, response: Response, value: Sealed) -> None:
        sealed = self._fernet.encrypt(zlib.compress(value.model_dump_json().encode())).decode()
        if len(sealed) > _PART_CHARS * _MOST_PARTS:
            raise Invalid("The credential is too long for a browser's cookies.")
        self._set(request, response, type(value), sealed)

    def remove(self, request: Request, response: Response, kind: type[Sealed]) -> None:
        self._set(request, response, kind, "")

    def _set(self, request: Request, response: Response, kind: type[Sealed], sealed: str) -> None:
        secure = self.origin(request).startswith("https:")
        for number, name in enumerate(_names(request, kind)):
            part = sealed[number * _PART_CHARS :][:_PART_CHARS]
            if part or name in request.cookies:
                age = int(kind.lifetime.total_seconds()) if part else 0
                response.set_cookie(name, part, age, path="/ui", secure=secure, httponly=True, samesite=kind.same_site)


def _names(request: Request, kind: type[Sealed]) -> list[str]:
    """All the ports of a host share their cookies, and two planes on one machine should not sign each other out."""
    port = request.headers.get("host", "").rpartition(":")[2]
    prefix = f"fnplane{port if port.isascii() and port.isdigit() else ''}"
    return [f"{prefix}-{kind.cookie}-{number}" for number in range(_MOST_PARTS)]
