"""The guard of the routes that prepare both functions and tasks, such as those that upload a folder."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from fnplane_contracts.errors import Forbidden
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.service import get_component
from fnplane_core.service.admin_routes import admin_route_of
from fnplane_core.service.guards import SENDER, ScopeGuard


@dataclass(frozen=True)
class TaskPolicies:
    """Holds the authenticator that reads an API key's policy for tasks, instead of its policy for functions."""

    authenticator: Authenticator


class _LaunchGuard(ScopeGuard):
    """Admits a caller who may register a function or launch a task. An API key has a separate policy for each."""

    async def admit(self, request: Request) -> Principal:
        try:
            return await super().admit(request)
        except Forbidden:
            with suppress(Forbidden):
                authenticator = get_component(request, TaskPolicies).authenticator
                principal = await authenticator.authenticate(request.headers.get("authorization"))
                if principal.key and Scope.LAUNCH_TASK in principal.scopes and not admin_route_of(request.scope):
                    request.scope[SENDER] = principal
                    return principal
            raise


CanLaunch = Annotated[Principal, Depends(_LaunchGuard(Scope.REGISTER_FUNCTION, Scope.LAUNCH_TASK))]
