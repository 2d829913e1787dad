"""Derives the record of a function that has none, from the values that its versions have and have had.

Functions have no record if release 0.1 deployed them, or if only NVCF's routes have been used on them.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fnplane_api.secrets.model import SecretsRecord, differing_names
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.secrets import SecretData, VersionedSecret

_MAX_FINGERPRINTS = 4


@dataclass(frozen=True)
class VersionHistory:
    """The latest few states of a version's secrets, which `ess` keeps."""

    version: FunctionVersion
    states: list[VersionedSecret]
    """Oldest first, and never empty."""
    has_calls: bool

    @property
    def values(self) -> SecretData:
        return self.states[-1].data

    @property
    def is_complete(self) -> bool:
        """Whether the oldest state is the one that the version was registered with."""
        return len(self.states) > self.version.secrets_revision

    @property
    def added(self) -> list[str]:
        """The names that may have been added after the version was registered."""
        return [name for name in self.values if not self.is_complete or name not in self.states[0].data]

    @property
    def overwritten(self) -> list[tuple[str, Any]]:
        """The name and value of each secret that the version once had, and has no longer."""
        return [
            (name, state.data[name])
            for state in self.states
            for name in differing_names(state.data, self.values)
            if name in state.data
        ]

    def written_at(self, name: str) -> datetime:
        """Return when a secret got its present value."""
        since = self.states[-1]
        for state in reversed(self.states):
            if name in differing_names(state.data, self.values):
                break
            since = state
        return since.metadata.created_time


def derive_record(histories: list[VersionHistory], main: FunctionVersion, *, is_proven: bool) -> SecretsRecord:
    """Return the record that fits the versions' secrets. `histories` is ordered from the oldest version to the newest.

    The current values are those of the `main` version, and a value that was overwritten has been replaced. Unless
    `is_proven`, the main version has never taken over, and so has replaced no other version's value.
    """
    by_rank = sorted(histories, key=lambda it: (it.version.id == main.id, it.version.created_at <= main.created_at))
    sources = {name: history for history in by_rank for name in history.values}
    old = [pair for history in histories for pair in history.overwritten]
    if is_proven:
        old += [(name, value) for name, source in sources.items() for value in _displaced(name, source, histories)]
    added = [name for history in histories for name in history.added if name in main.secret_names and name in sources]
    lost = [history.version.rollout_state.secrets for history in histories if not history.is_complete]
    return SecretsRecord(
        values={name: source.values[name] for name, source in sources.items()},
        added=list(dict.fromkeys(added)),
        fingerprints=list(filter(None, lost))[-_MAX_FINGERPRINTS:],
    ).replacing(old)


def _displaced(name: str, source: VersionHistory, histories: list[VersionHistory]) -> list[Any]:
    """Return the values of a secret that versions without calls have had since before `source` got the current one.

    A value that was set in place of the current one is left out. Release 0.1 let a deploy from a stale shell undo such
    a rotation, and a deploy with the right value must be able to repair that.
    """
    holders, current = [it for it in histories if name in it.values], (name, source.values[name])
    undone = [it.values[name] for it in holders if current in it.overwritten]
    older = [it.values[name] for it in holders if not it.has_calls and it.written_at(name) <= source.written_at(name)]
    return [value for value in older if value not in undone]


async def has_fingerprint(values: SecretData, fingerprints: list[str]) -> bool:
    """Return whether a set of secrets has one of these `salt:hash` strings, which release 0.1 made with scrypt."""
    text = json.dumps(values, sort_keys=True).encode()
    for salt, _, known in (fingerprint.partition(":") for fingerprint in fingerprints):
        actual = await asyncio.to_thread(hashlib.scrypt, text, salt=salt.encode(), n=2**14, r=8, p=5, dklen=16)
        if actual.hex() == known:
            return True
    return False
