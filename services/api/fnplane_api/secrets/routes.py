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
    """Merges by name. Running instances see the change in their secrets file, with no restart."""
    await secrets.merge(version, as_data(body.secrets))
