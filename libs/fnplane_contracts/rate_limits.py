"""Rate limits on calls and on LLM tokens. `api` stores them, and `invocation` enforces them."""

import re
from functools import lru_cache
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ExtensibleModel

_SECONDS_BY_UNIT = {"S": 1, "M": 60, "H": 3600, "D": 86400, "W": 604800}
_MAX_ACCOUNTS = 32

RateWindows = tuple[tuple[int, int], ...]
"""A rate limit, as pairs of (window length in seconds, number of calls or tokens allowed in that window)."""


@lru_cache(4096)
def parse_rate(rate: str, units: str = "SMHD") -> RateWindows:
    """Parse a rate such as `5-S,300-H` into (seconds, count) pairs, here `((1, 5), (3600, 300))`.

    Raise `ValueError` if the rate is malformed.
    """
    parts = [re.fullmatch(rf"([1-9][0-9]{{0,17}})-([{units}])", part.strip()) for part in rate.split(",")]
    windows = {_SECONDS_BY_UNIT[part[2]]: int(part[1]) for part in parts if part}
    if len(windows) != len(parts):
        per = f"{', '.join(units[:-1])} or {units[-1]}"
        raise ValueError(f"must be like 5-S or 5-S,300-H: counts of 1 or more per {per}, with no unit repeated")
    return tuple(windows.items())


def parse_token_rate(rate: str) -> RateWindows:
    """Parse an LLM token rate such as `1000-M` into (seconds, count) pairs, with the shortest period first.

    Unlike a rate of calls, a token rate may use the unit `W` for a week.
    """
    return tuple(sorted(parse_rate(rate, "SMHDW")))


def _check_rate(rate: str) -> str:
    parse_rate(rate)
    return rate


Rate = Annotated[str, Field(max_length=100), AfterValidator(_check_rate)]


class RateLimit(ExtensibleModel):
    """The limits on how often a function version may be called."""

    rate_limit: Rate | None = None
    """The limit for each calling account, such as `5-S,300-H` for 5 calls per second and 300 per hour.

    The units are S (second), M (minute), H (hour) and D (day).
    """
    exempted_nca_ids: Annotated[list[AccountId], Field(max_length=_MAX_ACCOUNTS)] | None = None
    """The accounts that `rateLimit` does not apply to."""
    per_nca_id_rate: Annotated[dict[AccountId, Rate], Field(max_length=_MAX_ACCOUNTS)] | None = None
    """Limits that replace `rateLimit` for individual accounts, by account id."""
    per_user_rate: Rate | None = None
    """The limit for each API key owner or token subject.

    It applies in addition to the limit of the user's account, even if that account is in `exemptedNcaIds`.
    """
    sync_check: bool = False
    """Accepted for compatibility with NVCF, and ignored.

    fnplane always checks the limits before it admits a call.
    """

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not (self.rate_limit or self.per_nca_id_rate or self.per_user_rate):
            raise ValueError("needs rateLimit, perNcaIdRate or perUserRate")
        if self.exempted_nca_ids and not self.rate_limit:
            raise ValueError("exemptedNcaIds needs rateLimit")
        if not set(self.exempted_nca_ids or ()).isdisjoint(self.per_nca_id_rate or ()):
            raise ValueError("an account cannot be in both exemptedNcaIds and perNcaIdRate")
        return self

    def for_account(self, account: str) -> RateWindows:
        rate = (self.per_nca_id_rate or {}).get(account, self.rate_limit)
        return parse_rate(rate) if rate and account not in (self.exempted_nca_ids or ()) else ()

    def for_user(self) -> RateWindows:
        return parse_rate(self.per_user_rate) if self.per_user_rate else ()
