"""Internal routes from which `invocation` learns functions' names, their deployed versions and how to call them."""

import re
from collections import defaultdict
from typing import Annotated

from fastapi import Query

from fnplane_api.functions.dependencies import FunctionId
from fnplane_api.versions.deployment import Deployment
from fnplane_api.versions.store import FunctionVersion, VersionStore, function_names
from fnplane_api.versions.traffic_split import Weights
from fnplane_contracts.accounts import AccountId
from fnplane_contracts.api import llm
from fnplane_contracts.api.functions import FunctionType, as_path
from fnplane_contracts.routing import EVERYONE, FunctionStatus, LlmRouting, NamedFunction, NameList, Route, RouteList
from fnplane_contracts.scopes import Scope
from fnplane_contracts.services import NAMED_CALL_PREFIX
from fnplane_core.pacing import paced
from fnplane_core.service import provided, requires, router

routes = router("/internal/v1")

CAN_READ = [requires(Scope.READ_ROUTES)]
VersionStoreDep = Annotated[VersionStore, provided(VersionStore)]

_NAMED_PREFIX_WORD = re.compile(rf"""{NAMED_CALL_PREFIX}(?<![^\s="']{NAMED_CALL_PREFIX})([\w.-]+)/?(?![^\s"';])""")


@routes.get("/routes/{functionId}", dependencies=CAN_READ)
async def list_routes(function_id: FunctionId, store: VersionStoreDep) -> RouteList:
    """List a function's deployed versions, with what the `invocation` service needs to route calls to them.

    Each entry has the version's status, rate limits and traffic percentage, and the accounts that it is shared with.
    """
    versions, split = await store.versions_and_split(function_id)
    weights, sharing = split.weights, await store.sharings.get(function_id)
    return RouteList(
        routes=[
            route_of(version, version.deployment, sharing.parties_of(version.id) if sharing else [], weights)
            for version in versions
            if version.deployment
        ]
    )


@routes.get("/llm-routes", dependencies=CAN_READ)
async def list_llm_routes(
    account: Annotated[AccountId, Query(description="The calling account.")], store: VersionStoreDep
) -> RouteList:
    """List the deployed LLM function versions that an account may call.

    The entries do not say which accounts each version is shared with.
    """
    usable = await store.versions.list(account) + await store.shared_with(account) + await store.shared_with(EVERYONE)
    versions = [version for version in usable if version.definition.function_type is FunctionType.LLM]
    deployed = {version.function_id for version in versions if version.deployment}
    weights = {id: (await store.split_of(id, await store.of_function(id))).weights for id in deployed}
    return RouteList(
        routes=[
            route_of(version, version.deployment, [], weights[version.function_id])
            async for version in paced(versions)
            if version.deployment
        ]
    )


@routes.get("/function-names", dependencies=CAN_READ)
async def list_function_names(
    account: Annotated[AccountId, Query(description="The account that owns the functions.")],
    store: VersionStoreDep,
    shared: Annotated[bool, Query(description="List only shared functions, with their authorized parties.")] = False,
) -> NameList:
    """List the names of an account's functions, so that the `invocation` service can serve calls by name."""
    versions, version_ids, functions = await store.versions.list(account), defaultdict(list), []
    for version in versions:
        version_ids[version.function_id].append(version.id)
    async for function_id, name in paced(function_names(versions).items()):
        sharing = await store.sharings.get(function_id) if shared else None
        parties = {id: frozenset(sharing.parties_of(id) if sharing else ()) for id in version_ids[function_id]}
        if not shared or any(parties.values()):
            functions.append(NamedFunction(function_id=function_id, name=name, versions=parties))
    return NameList(functions=functions)


def route_of(version: FunctionVersion, deployment: Deployment, parties: list[str], weights: Weights) -> Route:
    return Route(
        function_id=version.function_id,
        version_id=version.id,
        account=version.account,
        status=version.status,
        inference_url=as_path(version.definition.inference_url),
        rate_limit=version.definition.rate_limit,
        keeps_instances=version.status is FunctionStatus.ACTIVE
        and any(spec.min_instances for spec in deployment.specs),
        draining=deployment.draining,
        failure=deployment.failure,
        llm=_llm(version) if version.definition.function_type is FunctionType.LLM else None,
        parties=frozenset(parties),
        weight=weights.get(version.id, 0) if weights else None,
        name=version.definition.name,
        session_affinity=version.definition.session_affinity,
        host_header=version.definition.host_header,
        knows_prefix=_knows_prefix(version),
    )


def _knows_prefix(version: FunctionVersion) -> bool:
    """Return whether a version's own `/f/NAME` is a word of its command or of an environment variable."""
    definition = version.definition
    texts = [definition.container_args or "", *(variable.value for variable in definition.container_environment or ())]
    return any(definition.name in _NAMED_PREFIX_WORD.findall(text) for text in texts)


def _llm(version: FunctionVersion) -> LlmRouting:
    config = version.definition.llm_invocation_config
    models = {name: llm.served_model(llm_config) for name, llm_config in llm.llm_configs_of(version.definition).items()}
    return LlmRouting(created_at=version.created_at, models=models, priority=config.priority if config else None)
