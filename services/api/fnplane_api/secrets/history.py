"""Derives the record of a function that has none, from the values that its versions have and have had.

Functions have no record if release 0.1 deployed them, or if only NVCF's routes have been used on them.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from datetime import datetime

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

    The current values are those of the `main` version. Another value has been replaced if it was overwritten, or if it
    is older than the current one and its version gets no calls. A newer value may belong to a rollout in progress.
    Unless `is_proven`, the main version has never taken over, and so has replaced nothing.
    """
    by_rank = sorted(histories, key=lambda it: (it.version.id == main.id, it.version.created_at <= main.created_at))
    sources = {name: history for history in by_rank for name in history.values}
    old = [
        (name, state.data[name])
        for history in histories
        for state in history.states
        for name in differing_names(state.data, history.values)
        if name in state.data
    ]
    old += [
        (name, value)
        for history in histories
        for name, value in history.values.items()
        if is_proven and not history.has_calls and history.written_at(name) <= sources[name].written_at(name)
    ]
    added = [name for history in histories for name in history.added if name in main.secret_names and name in sources]
    lost = [history.version.rollout_state.secrets for history in histories if not history.is_complete]
    return SecretsRecord(
        values={name: source.values[name] for name, source in sources.items()},
        added=list(dict.fromkeys(added)),
        fingerprints=list(filter(None, lost))[-_MAX_FINGERPRINTS:],
    ).replacing(old)


async def has_fingerprint(values: SecretData, fingerprints: list[str]) -> bool:
    """Return whether a set of secrets has one of these `salt:hash` strings, which release 0.1 made with scrypt."""
    text = json.dumps(values, sort_keys=True).encode()
    for salt, _, known in (fingerprint.partition(":") for fingerprint in fingerprints):
        actual = await asyncio.to_thread(hashlib.scrypt, text, salt=salt.encode(), n=2**14, r=8, p=5, dklen=16)
        if actual.hex() == known:
            return True
    return False
