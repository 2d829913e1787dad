"""Internal routes from which `invocation` learns a function's deployed versions and how to call them."""

from typing import Annotated

from fnplane_api.dependencies import FunctionId
from fnplane_api.deployments.model import Deployment
from fnplane_api.functions import llm
from fnplane_api.functions.model import FunctionType, as_path
from fnplane_api.store import Version, VersionStore
from fnplane_api.traffic.model import Weights
from fnplane_core.clients.api import EVERYONE, FunctionStatus, Llm, Route, Routes
from fnplane_core.identity import AccountId, Scope
from fnplane_core.service import provided, requires, router

routes = router("/internal/v1")

CAN_READ = [requires(Scope.READ_ROUTES)]
Store = Annotated[VersionStore, provided(VersionStore)]


@routes.get("/routes/{functionId}", dependencies=CAN_READ)
async def list_routes(function_id: FunctionId, store: Store) -> Routes:
    """List a function's deployed versions, with their status, rate limits, traffic weights and authorized parties."""
    versions, sharing = await store.of_function(function_id), await store.sharings.get(function_id)
    weights = (await store.split_of(function_id, versions)).weights
    return Routes(
        routes=[
            _route(it, it.deployment, sharing.parties_of(it.id) if sharing else [], weights)
            for it in versions
            if it.deployment
        ]
    )


@routes.get("/llm-routes", dependencies=CAN_READ)
async def list_llm_routes(account: AccountId, store: Store) -> Routes:
    """List the deployed LLM function versions that an account may call. Their authorized parties are omitted."""
    usable = await store.versions.list(account) + await store.shared_with(account) + await store.shared_with(EVERYONE)
    versions = [it for it in usable if it.definition.function_type is FunctionType.LLM]
    deployed = {it.function_id for it in versions if it.deployment}
    weights = {id: (await store.split_of(id, await store.of_function(id))).weights for id in deployed}
    return Routes(routes=[_route(it, it.deployment, [], weights[it.function_id]) for it in versions if it.deployment])


def _route(version: Version, deployment: Deployment, parties: list[str], weights: Weights) -> Route:
    return Route(
        function_id=version.function_id,
        version_id=version.id,
        account=version.account,
        status=version.status,
        inference_url=as_path(version.definition.inference_url),
        rate_limit=version.definition.rate_limit,
        keeps_instances=version.status is FunctionStatus.ACTIVE and any(it.min_instances for it in deployment.specs),
        draining=deployment.draining,
        failure=deployment.failure,
        llm=_llm(version) if version.definition.function_type is FunctionType.LLM else None,
        parties=frozenset(parties),
        weight=weights.get(version.id, 0) if weights else None,
    )


def _llm(version: Version) -> Llm:
    config = version.definition.llm_invocation_config
    models = {name: llm.served(it) for name, it in llm.configs_of(version.definition).items()}
    return Llm(created_at=version.created_at, models=models, priority=config.priority if config else None)
