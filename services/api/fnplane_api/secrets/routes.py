"""The HTTP route that updates a function version's secrets."""

from typing import Annotated

from fnplane_api.dependencies import VERSION, version_in_path
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.store import Version
from fnplane_core.definitions import SecretsUpdate, as_data
from fnplane_core.identity import Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf/secrets")


@routes.put(VERSION, status_code=204)
async def update_secrets(
    body: SecretsUpdate,
    version: Annotated[Version, version_in_path(requires(Scope.UPDATE_SECRETS))],
    secrets: Annotated[FunctionSecrets, provided(FunctionSecrets)],
) -> None:
    """Add or replace a version's secrets by name, and keep its other secrets.

    Running instances see the change in their secrets file, without a restart. A deployed version that has no secrets
    cannot be given any.
    """
    await secrets.merge(version, as_data(body.secrets))
