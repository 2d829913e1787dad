"""Which of the accounts that have had an id a request for audit entries or usage is about."""

from dataclasses import dataclass
from datetime import datetime

from fastapi import Request

from fnplane_api.accounts.store import Accounts
from fnplane_core.errors import Forbidden, NotFound
from fnplane_core.identity import Principal
from fnplane_core.service import part
from fnplane_core.service.twins import twin_of


@dataclass(frozen=True)
class Generation:
    number: int
    since: datetime | None
    """When the one before it was deleted."""
    until: datetime | None
    """When it was deleted, if another has followed it."""


async def generation_asked_for(request: Request, caller: Principal, number: int | None) -> Generation:
    """Return the caller's own generation. Through a twin it is the latest, unless the admin names another."""
    account = await part(request, Accounts).record(caller.account)
    if twin_of(request.scope):
        number = account.generation if number is None else number
    elif number in (None, caller.generation):
        number = caller.generation
    else:
        raise Forbidden("generation: only an admin can read about another account that had this id.")
    if number > account.generation:
        raise NotFound(f"generation: the latest of account {account.id} is {account.generation}.")
    since = account.deletions[number - 1] if number else None
    return Generation(number, since, account.deletions[number] if number < account.generation else None)
