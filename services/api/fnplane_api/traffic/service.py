"""Reads, changes and rolls back a function's traffic split."""

from collections.abc import Callable
from uuid import UUID

from fnplane_api.functions.service import FunctionService
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.store import FunctionVersion, VersionStore
from fnplane_api.versions.traffic_split import TrafficSplit, Weights, nonzero_weights
from fnplane_contracts.errors import Invalid
from fnplane_core.identity import Principal


class TrafficService:
    """The operations on a function's traffic split."""

    def __init__(
        self,
        store: VersionStore,
        functions: FunctionService,
        secrets: FunctionSecrets,
        on_change: Callable[[FunctionVersion], None],
    ) -> None:
        self._store = store
        self._functions = functions
        self._secrets = secrets
        self._on_change = on_change

    async def get(self, caller: Principal, function_id: UUID) -> TrafficSplit:
        return await self._store.split_of(function_id, await self._versions(caller, function_id))

    async def put(self, caller: Principal, function_id: UUID, weights: Weights) -> TrafficSplit:
        """Set the function's traffic split. Empty `weights` remove the split."""
        return await self._change(caller, function_id, lambda _: weights)

    async def roll_back(self, caller: Principal, function_id: UUID) -> TrafficSplit:
        def previous(split: TrafficSplit) -> Weights:
            if split.previous is None:
                raise Invalid(f"Function {function_id} has had no other split, or that split's versions are deleted.")
            return split.previous

        return await self._change(caller, function_id, previous)

    async def _versions(self, caller: Principal, function_id: UUID) -> list[FunctionVersion]:
        """Return all of the function's versions.

        A traffic split affects every version, so refuse an API key that is restricted to only some of them.
        """
        caller.require_covers(function_id)
        return await self._functions.own_versions(caller, function_id)

    async def _change(
        self, caller: Principal, function_id: UUID, new_weights: Callable[[TrafficSplit], Weights]
    ) -> TrafficSplit:
        versions = await self._versions(caller, function_id)

        def change(stored: TrafficSplit | None) -> TrafficSplit:
            split = (stored or TrafficSplit(function_id=function_id)).restricted_to(
                {version.id for version in versions}
            )
            return with_weights(split, new_weights(split), versions)

        before = await self._store.split_of(function_id, versions)
        after = new_weights(before)
        for version in versions:
            may_gain_calls = after.get(version.id, 0) > before.weights.get(version.id, 0) if after else before.weights
            if version.deployment and may_gain_calls:
                await self._secrets.prepare_to_serve(version)
        split = await self._store.splits.update((function_id,), change)
        for version in [version for version in versions if version.deployment] or versions[:1]:
            self._on_change(version)
        return split


def with_weights(split: TrafficSplit, weights: Weights, versions: list[FunctionVersion]) -> TrafficSplit:
    """Return the split with new weights. Raise `Invalid` if they name an unknown version, or would fail every call."""
    _require_known(weights, versions)
    if nonzero_weights(weights) == nonzero_weights(split.weights):  # A repeated request must not overwrite `previous`.
        return split.changed(weights=weights)
    _require_served(weights, versions)
    return split.changed(weights=weights, previous=split.weights)


def _require_known(weights: Weights, versions: list[FunctionVersion]) -> None:
    if unknown := weights.keys() - {version.id for version in versions}:
        raise Invalid(f"weights: function {versions[0].function_id} has no version {min(unknown)}.")


def _require_served(weights: Weights, versions: list[FunctionVersion]) -> None:
    """Raise `Invalid` if a new traffic split would send all calls to versions that cannot take calls.

    If none of the function's versions can take calls at present, any split is accepted, because it makes nothing worse.
    """
    weighted = [version for version in versions if weights.get(version.id)]
    serving = [version for version in versions if version.status.takes_calls]
    if weighted and serving and not any(version in serving for version in weighted):
        states = ", ".join(f"{version.id} is {version.status}" for version in weighted)
        raise Invalid(f"Every call would fail, as no version with weight takes calls: {states}. Deploy one first.")
