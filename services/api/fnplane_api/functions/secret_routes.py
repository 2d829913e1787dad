"""The HTTP route that updates a function version's secrets."""

from typing import Annotated

from fnplane_api.functions.dependencies import VERSION_PATH, version_in_path
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.definitions import SecretsUpdate, as_secret_data
from fnplane_contracts.scopes import Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/secrets")


@routes.put(VERSION_PATH, status_code=204)
async def update_secrets(
    body: SecretsUpdate,
    version: Annotated[FunctionVersion, version_in_path(requires(Scope.UPDATE_SECRETS))],
    secrets: Annotated[FunctionSecrets, provided(FunctionSecrets)],
) -> None:
    """Add or replace a version's secrets by name, and keep its other secrets.

    Running instances see the change in their secrets file, without a restart. A version that has no secrets yet must be
    undeployed before it can be given its first one.
    """
    await secrets.merge(version, as_secret_data(body.secrets))
