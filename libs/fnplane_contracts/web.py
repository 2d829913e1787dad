"""The settings of a function that is a web app."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.enums import CaseInsensitiveEnum

_Token = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$", max_length=128)]
_NOT_A_SESSION_HEADER = re.compile(
    r"(accept|access-control|content|function|nvcf|proxy|sec|x-forwarded)(-.*)?|authorization|cache-control|connection"
    r"|(set-)?cookie|date|expect|forwarded|host|keep-alive|location|origin|te|trailer|transfer-encoding|upgrade|vary"
    r"|x-real-ip"
)
PLATFORM_COOKIE = r"(__Host-)?fnplane\d*-"
"""A pattern for the start of the cookie names that are reserved for a browser's sign-in and for the console."""


class HostHeader(CaseInsensitiveEnum):
    """Which address a function gets in the `Host` header of a direct call."""

    PUBLIC = "PUBLIC"
    INSTANCE = "INSTANCE"


class SessionAffinity(ExtensibleModel):
    """Where a function's session ids are. Direct calls with an id return to the instance that gave it."""

    header: _Token | None = None
    """The name of the header that holds the id, in responses and in requests."""
    cookie: _Token | None = None
    """The name of the cookie that holds the id. If the function sets no such cookie, fnplane does."""

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if bool(self.header) == bool(self.cookie):
            raise ValueError("needs either header or cookie")
        if self.header and _NOT_A_SESSION_HEADER.fullmatch(self.header.lower().replace("_", "-")):
            raise ValueError(f"the header {self.header} has a meaning to HTTP or fnplane, so it cannot hold a session")
        if self.cookie and re.match(PLATFORM_COOKIE, self.cookie):
            raise ValueError(f"the cookie name {self.cookie} is reserved for fnplane")
        return self
