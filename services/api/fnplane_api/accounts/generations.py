"""Resolves which account generation an audit or usage request refers to.

An account id can be reused after its account is deleted. The accounts that have had one id are numbered from 0, and
that number is the generation.
"""

from dataclasses import dataclass
from datetime import datetime

from fastapi import Request

from fnplane_api.accounts.store import AccountStore
from fnplane_contracts.errors import Forbidden, NotFound
from fnplane_core.identity import Principal
from fnplane_core.service import get_component
from fnplane_core.service.admin_routes import admin_route_of


@dataclass(frozen=True)
class AccountGeneration:
    """One of the accounts that have had an id, and the period in which it had the id."""

    number: int
    since: datetime | None
    """When the previous generation was deleted. None for the first generation."""
    until: datetime | None
    """When this generation was deleted. None for the latest generation."""


async def resolve_generation(request: Request, caller: Principal, number: int | None) -> AccountGeneration:
    """Return the account generation that a request may read.

    A caller gets only its own generation. On an admin route the default is the latest generation, and `number` can
    select another.
    """
    account = await get_component(request, AccountStore).record(caller.account)
    if admin_route_of(request.scope):
        number = account.generation if number is None else number
    elif number in (None, caller.generation):
        number = caller.generation
    else:
        raise Forbidden("generation: only an admin can read about another account that had this id.")
    if number > account.generation:
        raise NotFound(f"generation: the latest of account {account.id} is {account.generation}.")
    since = account.deletions[number - 1] if number else None
    return AccountGeneration(number, since, account.deletions[number] if number < account.generation else None)
