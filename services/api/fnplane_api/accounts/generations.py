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
    """The period during which an account id belonged to one particular account.

    An id can have several such periods, because a new account can reuse the id of a deleted one.
    """

    number: int
    since: datetime | None
    """When the previous account with this id was deleted. None if no earlier account had the id."""
    until: datetime | None
    """When this account was deleted. None if it is the latest account with the id."""


async def resolve_generation(request: Request, caller: Principal, number: int | None) -> AccountGeneration:
    """Choose which generation of an account id a request for an audit log or usage reads.

    An id can be reused after a deletion. The accounts that have had it are its generations, numbered from 0. The result
    gives the chosen generation's number, and the period in which it had the id.

    An ordinary caller gets its own account's generation, and `Forbidden` is raised if `number` names another. A request
    to an admin route gets the generation `number`, or the latest one if `number` is None.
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
