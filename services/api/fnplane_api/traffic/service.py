"""Reads, changes and rolls back a function's traffic split."""

from collections.abc import Callable
from uuid import UUID

from fnplane_api.functions.service import Functions
from fnplane_api.store import Version, VersionStore
from fnplane_api.traffic.model import Weights, shares
from fnplane_api.traffic.store import Split
from fnplane_core.errors import Invalid
from fnplane_core.identity import Principal


class Splits:
    def __init__(self, store: VersionStore, functions: Functions, on_change: Callable[[Version], None]) -> None:
        self._store = store
        self._functions = functions
        self._on_change = on_change

    async def get(self, caller: Principal, function_id: UUID) -> Split:
        return await self._store.split_of(function_id, await self._versions(caller, function_id))

    async def put(self, caller: Principal, function_id: UUID, weights: Weights) -> Split:
        """Set the function's traffic split. Empty `weights` remove the split."""
        return await self._change(caller, function_id, lambda _: weights)

    async def roll_back(self, caller: Principal, function_id: UUID) -> Split:
        def previous(split: Split) -> Weights:
            if split.previous is None:
                raise Invalid(f"Function {function_id} has had no other split, or that split's versions are deleted.")
            return split.previous

        return await self._change(caller, function_id, previous)

    async def _versions(self, caller: Principal, function_id: UUID) -> list[Version]:
        """Return all of the function's versions. A split affects them all, so refuse a key that covers only some."""
        caller.require_cover(function_id)
        return await self._functions.versions(caller, function_id)

    async def _change(self, caller: Principal, function_id: UUID, wanted: Callable[[Split], Weights]) -> Split:
        versions = await self._versions(caller, function_id)

        def change(stored: Split | None) -> Split:
            split = (stored or Split(function_id=function_id)).among({it.id for it in versions})
            weights = wanted(split)
            _require_known(weights, versions)
            if shares(weights) == shares(split.weights):  # A repeated request must not overwrite `previous`.
                return split.changed(weights=weights)
            _require_served(weights, versions)
            return split.changed(weights=weights, previous=split.weights)

        split = await self._store.splits.update((function_id,), change)
        for version in [it for it in versions if it.deployment] or versions[:1]:
            self._on_change(version)
        return split


def _require_known(weights: Weights, versions: list[Version]) -> None:
    if unknown := weights.keys() - {it.id for it in versions}:
        raise Invalid(f"weights: function {versions[0].function_id} has no version {min(unknown)}.")


def _require_served(weights: Weights, versions: list[Version]) -> None:
    """Raise `Invalid` if the weights would move all traffic from serving versions to versions that take no calls."""
    weighted = [it for it in versions if weights.get(it.id)]
    serving = [it for it in versions if it.status.takes_calls]
    if weighted and serving and not any(it in serving for it in weighted):
        states = ", ".join(f"{it.id} is {it.status}" for it in weighted)
        raise Invalid(f"Every call would fail, as no version with weight takes calls: {states}. Deploy one first.")
