"""The HTTP route that reads and follows a function version's logs."""

from typing import Annotated

from fastapi import Request, Response

from fnplane_api.functions.dependencies import VERSION_PATH, FunctionServiceDep, version_in_path
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_core.service.logs import AS_JSON_LINES, LogQuery, LogReaders, LogTarget

routes = router("/v2/nvcf/logs")


@routes.get(VERSION_PATH, **AS_JSON_LINES)
async def read_function_log(
    version: Annotated[FunctionVersion, version_in_path(requires(Scope.LIST_FUNCTIONS_DETAILS, Scope.DEPLOY_FUNCTION))],
    query: LogQuery,
    request: Request,
    functions: FunctionServiceDep,
    readers: Annotated[LogReaders, provided(LogReaders)],
) -> Response:
    """Read the logs of all of a version's instances, including instances that have ended.

    The response is JSON Lines, with one `{time, instanceId, line}` object for each log line.
    """

    async def is_over(caller: Principal) -> bool:
        await functions.get(caller, version.function_id, version.id)
        return False  # A version can always be deployed again, so its log never ends.

    return readers.respond(request, LogTarget(version.account, version.id, is_over), query)
