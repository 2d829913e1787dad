"""An LLM function's settings: `api` keeps them, and `invocation` acts on them."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, model_validator

from fnplane_core.identity import AccountId
from fnplane_core.wire import Document, Integer

_MOST_ACCOUNTS = 64
_ALIASES = {"groq-multiregion": "wait-and-widen", "pulsar-multiregion": "pulsar-wait-and-widen"}


class RoutingMethod(StrEnum):
    """Read in any case, and with `_` for `-`."""

    POWER_OF_TWO = "power-of-two"
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"
    WAIT_AND_WIDEN = "wait-and-widen"
    PULSAR = "pulsar"
    PULSAR_WAIT_AND_WIDEN = "pulsar-wait-and-widen"
    PREFIX_AWARE = "prefix-aware"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        name = str(value).strip().lower().replace("_", "-")
        return next((method for method in cls if method == _ALIASES.get(name, name)), None)


Urgency = Annotated[Integer, Field(ge=0, lt=2**32)]


class Priority(Document):
    """The order of waiting calls. 0 is the most urgent."""

    default_priority: Urgency | None = None
    per_account_priority: Annotated[dict[AccountId, Urgency], Field(max_length=_MOST_ACCOUNTS)] | None = None

    @model_validator(mode="after")
    def _has_its_default(self) -> Self:
        if self.per_account_priority and self.default_priority is None:
            raise ValueError("perAccountPriority needs defaultPriority")
        return self

    def of(self, account: str) -> int | None:
        return (self.per_account_priority or {}).get(account, self.default_priority)


def as_endpoint(uri: str) -> str:
    """The form in which a model's `uris` are compared."""
    return "/" + uri.strip("/").lower()
