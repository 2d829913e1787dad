"""The HTTP routes that list, set and remove the secrets of a function or of one version."""

from typing import Annotated, Any

from fastapi import Depends, Path

from fnplane_api.functions.dependencies import (
    FUNCTION_PATH,
    VERSION_PATH,
    FunctionId,
    FunctionServiceDep,
    VersionId,
)
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.secrets import SecretList
from fnplane_contracts.definitions import SecretName, SecretsUpdate, as_secret_data
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/secrets")


def _all_versions(guard: Any) -> Any:
    """Return a dependency that loads all versions of the function in the path, for a caller who may use all of them."""

    async def find(
        caller: Annotated[Principal, guard], function_id: FunctionId, functions: FunctionServiceDep
    ) -> list[FunctionVersion]:
        caller.require_covers(function_id)
        return await functions.own_versions(caller, function_id)

    return Depends(find)


SecretsDep = Annotated[FunctionSecrets, provided(FunctionSecrets)]
FunctionToChange = Annotated[list[FunctionVersion], _all_versions(requires(Scope.UPDATE_SECRETS))]
FunctionToList = Annotated[
    list[FunctionVersion], _all_versions(requires(Scope.LIST_FUNCTIONS_DETAILS, Scope.UPDATE_SECRETS))
]


@routes.get(FUNCTION_PATH)
async def list_function_secrets(versions: FunctionToList, secrets: SecretsDep) -> SecretList:
    """List the names of a function's secrets. A deploy needs no value for these."""
    return SecretList(secrets=await secrets.describe(versions))


@routes.put(FUNCTION_PATH, status_code=204)
async def set_function_secrets(body: SecretsUpdate, versions: FunctionToChange, secrets: SecretsDep) -> None:
    """Add or replace a function's secrets by name, and keep its other secrets.

    The deployed versions get the values now, and any other version when it is next deployed. A replaced value comes
    back only by being set again. Instances are replaced one at a time if the secret is an environment variable, or is
    their first. Otherwise their secrets file changes without a restart.
    """
    await secrets.set(versions, as_secret_data(body.secrets))


@routes.delete(FUNCTION_PATH + "/names/{secretName}", status_code=204)
async def unset_function_secret(
    name: Annotated[SecretName, Path(alias="secretName", description="The secret's name.")],
    versions: FunctionToChange,
    secrets: SecretsDep,
) -> None:
    """Remove a secret from a function. This is refused while a deployed version needs it, as a variable or a login."""
    await secrets.unset(versions, name)


@routes.put(VERSION_PATH, status_code=204)
async def update_secrets(
    body: SecretsUpdate,
    caller: Annotated[Principal, requires(Scope.UPDATE_SECRETS)],
    function_id: FunctionId,
    version_id: VersionId,
    functions: FunctionServiceDep,
    secrets: SecretsDep,
) -> None:
    """Add or replace one version's secrets by name, and keep its other secrets.

    Its instances are replaced one at a time if the secret is an environment variable, or is their first. Otherwise
    their secrets file changes without a restart. If the version serves most of the function's calls, later rollouts use
    the new values too.
    """
    version = await functions.get(caller, function_id, version_id)
    await secrets.merge(version, as_secret_data(body.secrets), covers_function=caller.covers(function_id))
