"""The routing and priority settings of LLM functions. `api` stores them, and `invocation` applies them."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, model_validator

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ExtensibleModel, Integer

_MAX_ACCOUNTS = 64
_ALIASES = {"groq-multiregion": "wait-and-widen", "pulsar-multiregion": "pulsar-wait-and-widen"}

PriorityLevel = Annotated[Integer, Field(ge=0, lt=2**32)]


class RoutingMethod(StrEnum):
    """How an LLM function's calls are spread over its instances. Case is ignored, and `_` is read as `-`."""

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


class Priority(ExtensibleModel):
    """The priorities that order queued calls. 0 is the most urgent."""

    default_priority: PriorityLevel | None = None
    """The priority of the accounts that `perAccountPriority` does not list. 0 is the most urgent."""
    per_account_priority: Annotated[dict[AccountId, PriorityLevel], Field(max_length=_MAX_ACCOUNTS)] | None = None
    """The priorities of individual accounts, by account id. Requires `defaultPriority`."""

    @model_validator(mode="after")
    def _require_default(self) -> Self:
        if self.per_account_priority and self.default_priority is None:
            raise ValueError("perAccountPriority needs defaultPriority")
        return self

    def for_account(self, account: str) -> int | None:
        return (self.per_account_priority or {}).get(account, self.default_priority)


def normalize_endpoint(uri: str) -> str:
    """Normalize one of a model's API paths for comparison.

    The result is in lower case, starts with a slash, and has no trailing slash.
    """
    return "/" + uri.strip("/").lower()
