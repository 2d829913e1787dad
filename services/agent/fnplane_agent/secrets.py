"""Fetching an instance's secrets from `ess`, with an assertion that `icms` makes out for that instance alone."""

import asyncio
import base64
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from fnplane_agent.masking import Masker
from fnplane_core.clients.agent_link import AgentLink, Assignment, Purpose
from fnplane_core.clients.credentials import Credential, Renewing
from fnplane_core.clients.ess import EssClient, SecretData
from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.files import write_atomically
from fnplane_core.loops import repeat
from fnplane_core.telemetries import Destination, basic_credentials, destination_path

SECRETS, ACCOUNTS_SECRETS = "secrets.json", "accounts-secrets.json"
TELEMETRY_SECONDS = 60
"""How often an instance looks for new telemetry credentials, in case nothing tells it."""

SecretFiles = dict[str, SecretData]
"""By the file's name."""


def write_files(directory: Path, files: SecretFiles, mode: int = 0o600) -> None:
    """Write those that have changed. A reader sees the old file or the new."""
    for name, secrets in files.items():
        path, text = directory / name, json.dumps(secrets)
        if not path.exists() or path.read_bytes() != text.encode():
            write_atomically(path, text, durable=False, mode=mode)


def values_of(files: SecretFiles) -> list[Any]:
    """All that is to be masked. A telemetry's user and password also count as the header that they are sent in."""
    values = [value for secrets in files.values() for value in secrets.values()]
    for value in files.get(ACCOUNTS_SECRETS, {}).values():
        values += basic_credentials(value)
    return values


class SecretDirectory:
    """An instance's secrets on its host, and a record of every value that it has had, which a later agent must mask.

    The record is in `home`, and goes with that, as the log is sent after the instance has ended.
    """

    def __init__(self, path: Path, home: Path, mode: int = 0o600) -> None:
        self.masker = Masker()
        self._path = path
        self._record = home / "masked.json"
        self._mode = mode
        self._recorded = _read(self._record) or []
        self.masker.learn(self._recorded)
        if files := {name: it for name in (SECRETS, ACCOUNTS_SECRETS) if isinstance(it := _read(path / name), dict)}:
            self.masker.learn(values_of(files))

    def write(self, files: SecretFiles) -> None:
        """Record the values first, so that the function never has one that is not masked."""
        self.masker.learn(values_of(files))
        if any(value not in self._recorded for value in self.masker.values):
            write_atomically(self._record, json.dumps(self.masker.values))
            self._recorded = self.masker.values
        write_files(self._path, files, self._mode)

    def remove_files(self) -> None:
        for name in (SECRETS, ACCOUNTS_SECRETS):
            (self._path / name).unlink(missing_ok=True)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


@dataclass(frozen=True)
class RegistryLogin:
    user: str
    password: str = field(repr=False)

    @classmethod
    def decode(cls, encoded: str) -> Self:
        """From base64 of `user:password`."""
        return cls(*base64.b64decode(encoded).decode().split(":", 1))


@dataclass(frozen=True)
class SecretSource:
    cluster_id: UUID
    link: AgentLink
    ess: EssClient

    async def fetch(self, assignment: Assignment) -> SecretFiles:
        files = {}
        if path := assignment.launch.secrets_path:
            files[SECRETS] = await self._read(assignment, path, Purpose.SECRETS)
        if destinations := await self.destinations(assignment):
            files[ACCOUNTS_SECRETS] = {it.name: it.value for it in destinations.values()}
        return files

    async def destinations(self, assignment: Assignment) -> dict[UUID, Destination]:
        launch = assignment.launch
        ids = dict.fromkeys(launch.telemetries.ids.values()) if launch.telemetries else {}
        return {
            id: Destination.model_validate(
                await self._read(assignment, destination_path(launch.account, id), Purpose.SECRETS)
            )
            for id in ids
        }

    async def follow(self, assignment: Assignment, stale: asyncio.Event, write: Callable[[SecretFiles], None]) -> None:
        """Write the secrets anew whenever `stale` is set."""

        async def update() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(TELEMETRY_SECONDS if assignment.launch.telemetries else None):
                    await stale.wait()
            stale.clear()
            try:
                write(await self.fetch(assignment))
            except NotFound:
                pass  # The instance or its version is being removed.
            except OSError as error:
                stale.set()
                raise Unavailable(f"They cannot be written: {error.strerror}.") from error
            except Exception:
                stale.set()
                raise

        await repeat("Updating secrets", update, every=0)

    async def registry_logins(self, assignment: Assignment, path: str | None = None) -> list[RegistryLogin]:
        """The account's credentials at `path`, or else for the image's registry. A public image needs none."""
        found = await self.encoded_logins(assignment, path or assignment.launch.pull_secrets_path)
        return [RegistryLogin.decode(value) for value in found]

    async def encoded_logins(self, assignment: Assignment, path: str | None) -> list[str]:
        """Base64 of `user:password`."""
        try:
            return [] if path is None else list((await self._read(assignment, path, Purpose.PULL)).values())
        except NotFound:
            return []

    def credential(self, assignment: Assignment, purpose: Purpose) -> Credential:
        return Renewing(partial(self.link.assertion, self.cluster_id, assignment.instance_id, purpose))

    async def _read(self, assignment: Assignment, path: str, purpose: Purpose) -> SecretData:
        assertion = await self.link.assertion(self.cluster_id, assignment.instance_id, purpose)
        return (await self.ess.read(path, assertion.token)).data
