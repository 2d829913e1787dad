"""Gathers what functions' summaries are computed from."""

from collections import defaultdict
from uuid import UUID

from fnplane_api.functions.service import FunctionService
from fnplane_api.rollouts.model import Rollout
from fnplane_api.rollouts.store import RolloutStore
from fnplane_api.summaries import model
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_api.versions.traffic_split import Weights
from fnplane_contracts.api.functions import Visibility
from fnplane_contracts.api.summaries import FunctionSummary, RolloutSummary
from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_contracts.readiness import WorkloadReadiness
from fnplane_contracts.scopes import Scope
from fnplane_contracts.workloads import without_log
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity import Principal

_DETAIL_SCOPES = {Scope.LIST_FUNCTIONS_DETAILS, Scope.DEPLOY_FUNCTION}


class SummaryService:
    """Summarizes the functions that a caller can see."""

    def __init__(
        self, store: VersionStore, rollouts: RolloutStore, functions: FunctionService, icms: IcmsClient
    ) -> None:
        self._rollouts = rollouts
        self._store = store
        self._functions = functions
        self._icms = icms

    async def one(self, caller: Principal, function_id: UUID) -> FunctionSummary:
        (summary,) = await self._summarize(caller, await self._functions.usable_versions(caller, function_id))
        return summary

    async def all(self, caller: Principal) -> list[FunctionSummary]:
        summaries = await self._summarize(caller, await self._functions.visible_to(caller, set(Visibility)))
        return sorted(summaries, key=lambda summary: (summary.name, summary.function_id))

    async def _summarize(self, caller: Principal, versions: list[FunctionVersion]) -> list[FunctionSummary]:
        readiness = await self._readiness([version.id for version in versions if version.deployment])
        functions: dict[tuple[str, UUID], list[FunctionVersion]] = defaultdict(list)
        for version in versions:
            functions[version.account, version.function_id].append(version)
        sees_details = not _DETAIL_SCOPES.isdisjoint(caller.scopes)
        in_progress = await self._rollouts.in_progress(caller.account) if sees_details else []
        rollouts = {it.function_id: _rollout_summary(it) for it in in_progress if caller.covers(it.function_id)}
        summaries = []
        for (owner, function_id), usable in functions.items():
            weights = await self._weights(owner, function_id)
            summary = model.summarize(usable, weights, readiness, with_causes=sees_details and owner == caller.account)
            summaries.append(summary.changed(rollout=rollouts.get(function_id)))
        return summaries

    async def _readiness(self, version_ids: list[UUID]) -> dict[UUID, list[WorkloadReadiness]] | None:
        """Return the condition of the versions' instances, or None if `icms` is down or of an older release."""
        try:
            return await self._icms.readiness(version_ids)
        except (Unavailable, NotFound):
            return None

    async def _weights(self, owner: str, function_id: UUID) -> Weights:
        """Return a function's traffic split, which also depends on the versions that the caller cannot see."""
        split = await self._store.splits.get(function_id)
        if split is None or not split.weights:
            return {}
        return split.restricted_to({it.id for it in await self._store.versions.list(owner, function_id)}).weights


def _rollout_summary(rollout: Rollout) -> RolloutSummary:
    return RolloutSummary(
        id=rollout.id,
        action=rollout.action,
        version_id=rollout.version_id,
        status=rollout.status,
        message=without_log(rollout.message),
        waiting_for=rollout.waiting_for,
    )
