"""Fetches an instance's secrets from the secret service, `ess`, and writes them to files.

Each read needs an assertion, which is a token that is valid for that one instance. The agent gets assertions from
`icms`, the service that manages clusters and instances.
"""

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

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.logs.masking import SecretMasker
from fnplane_contracts.agents import AssertionPurpose, Assignment
from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_contracts.launches import Launch
from fnplane_contracts.secrets import SecretData, as_variable
from fnplane_contracts.telemetries import TelemetryDestination, basic_credentials, destination_path
from fnplane_core.clients.credentials import Credential, RenewingCredential
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.files import write_atomically
from fnplane_core.loops import repeat

SECRETS_FILE, ACCOUNTS_SECRETS_FILE = "secrets.json", "accounts-secrets.json"
TELEMETRY_REFRESH_SECONDS = 60
"""The seconds between fetches of an instance's telemetry credentials.

The credentials are polled because the agent is not always notified when they change.
"""

SecretFiles = dict[str, SecretData]
"""The contents of an instance's secret files, keyed by file name."""


def write_secret_files(directory: Path, files: SecretFiles, mode: int = 0o600) -> None:
    """Write the secret files that have changed. Each write is atomic, so a reader never sees a partial file."""
    for name, secrets in files.items():
        path, text = directory / name, json.dumps(secrets)
        if not path.exists() or path.read_bytes() != text.encode():
            write_atomically(path, text, durable=False, mode=mode)


def secret_variables(launch: Launch, files: SecretFiles) -> dict[str, str]:
    """Return the secrets that an instance gets as environment variables. Raises `StartFailed` if one is missing."""
    secrets = files.get(SECRETS_FILE, {})
    if missing := set(launch.secret_environment) - secrets.keys():
        raise StartFailed(f"The secret {min(missing)} has no value.")
    return {name: as_variable(secrets[name]) for name in launch.secret_environment}


def values_to_mask(files: SecretFiles) -> list[Any]:
    """Return every secret value to mask in an instance's logs.

    For a telemetry credential with a user name and password, the list also has their base64 form, as it would appear in
    a Basic authorization header.
    """
    values = [value for secrets in files.values() for value in secrets.values()]
    for value in files.get(ACCOUNTS_SECRETS_FILE, {}).values():
        values += basic_credentials(value)
    return values


class SecretDirectory:
    """Manages the files that hold the secrets of an instance on the agent's host.

    The agent masks secret values in the instance's log. So that a restarted agent can do so too, this class also
    records the current and past values in a separate file in `instance_dir`. That file is kept after the instance's
    secret files are deleted, because the agent may still be sending the log of an instance that has ended.
    """

    def __init__(self, path: Path, instance_dir: Path, mode: int = 0o600) -> None:
        self.masker = SecretMasker()
        self._path = path
        self._record = instance_dir / "masked.json"
        self._mode = mode
        self._recorded = _read_json(self._record) or []
        self.masker.update(self._recorded)
        if files := {
            name: secrets
            for name in (SECRETS_FILE, ACCOUNTS_SECRETS_FILE)
            if isinstance(secrets := _read_json(path / name), dict)
        }:
            self.masker.update(values_to_mask(files))

    def write(self, files: SecretFiles) -> None:
        """Write the instance's secret files.

        The new values are first added to the list of values that are masked in logs. The function therefore cannot read
        and log a secret before it is masked.
        """
        self.masker.update(values_to_mask(files))
        if any(value not in self._recorded for value in self.masker.values):
            write_atomically(self._record, json.dumps(self.masker.values))
            self._recorded = self.masker.values
        write_secret_files(self._path, files, self._mode)

    def remove_files(self) -> None:
        for name in (SECRETS_FILE, ACCOUNTS_SECRETS_FILE):
            (self._path / name).unlink(missing_ok=True)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


@dataclass(frozen=True)
class RegistryLogin:
    """A user name and password for an image registry, a chart repository or an artifact source."""

    user: str
    password: str = field(repr=False)

    @classmethod
    def decode(cls, encoded: str) -> Self:
        """Parse the base64 encoding of `user:password`."""
        return cls(*base64.b64decode(encoded).decode().split(":", 1))


@dataclass(frozen=True)
class SecretSource:
    """Reads the secrets, registry credentials and telemetry destinations of a cluster's instances."""

    cluster_id: UUID
    icms: IcmsAgentClient
    ess: EssClient

    async def fetch(self, assignment: Assignment) -> SecretFiles:
        """Return the secret files that an instance should have."""
        files = {}
        if path := assignment.launch.secrets_path:
            files[SECRETS_FILE] = await self._read(assignment, path, AssertionPurpose.SECRETS)
        if destinations := await self.destinations(assignment):
            files[ACCOUNTS_SECRETS_FILE] = {it.name: it.value for it in destinations.values()}
        return files

    async def destinations(self, assignment: Assignment) -> dict[UUID, TelemetryDestination]:
        """Return the endpoints that receive the instance's telemetry, with their credentials, keyed by endpoint id."""
        launch = assignment.launch
        ids = dict.fromkeys(launch.telemetries.ids.values()) if launch.telemetries else {}
        return {
            id: TelemetryDestination.model_validate(
                await self._read(assignment, destination_path(launch.account, id), AssertionPurpose.SECRETS)
            )
            for id in ids
        }

    async def keep_updated(
        self, assignment: Assignment, stale: asyncio.Event, write: Callable[[SecretFiles], None]
    ) -> None:
        """Keep an instance's secrets up to date, until cancelled.

        The caller sets the event `stale` when the secrets have changed. This method then fetches them, and passes them
        to the callback `write`. If the instance exports telemetry, the secrets are also fetched periodically, because a
        change of its telemetry credentials is not always announced.
        """

        async def update() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(TELEMETRY_REFRESH_SECONDS if assignment.launch.telemetries else None):
                    await stale.wait()
            stale.clear()
            try:
                write(await self.fetch(assignment))
            except NotFound:
                pass  # The instance or its version is being removed.
            except OSError as error:
                stale.set()
                raise Unavailable(f"The secret files cannot be written: {error.strerror}.") from error
            except Exception:
                stale.set()
                raise

        await repeat("Updating secrets", update, every=0)

    async def registry_credentials(self, assignment: Assignment, path: str | None = None) -> list[RegistryLogin]:
        """Return the credentials that the instance's account has stored for an image registry.

        `path` says where the secret service keeps the credentials for that registry. If `path` is omitted, the registry
        is the one that hosts the instance's own image. The list is empty if the account has stored no credentials. That
        is not an error, because a public image needs none.
        """
        encoded = await self.encoded_credentials(assignment, path or assignment.launch.pull_secrets_path)
        return [RegistryLogin.decode(value) for value in encoded]

    async def encoded_credentials(self, assignment: Assignment, path: str | None) -> list[str]:
        """Return the credentials that the secret service stores at `path`, each as base64 of `user:password`."""
        try:
            return [] if path is None else list((await self._read(assignment, path, AssertionPurpose.PULL)).values())
        except NotFound:
            return []

    def credential(self, assignment: Assignment, purpose: AssertionPurpose) -> Credential:
        """Return a self-renewing token with which to call the control plane on behalf of the instance.

        The token is valid only for `purpose`, such as reporting a task's progress or rendering a chart.
        """
        return RenewingCredential(partial(self.icms.assertion, self.cluster_id, assignment.instance_id, purpose))

    async def _read(self, assignment: Assignment, path: str, purpose: AssertionPurpose) -> SecretData:
        assertion = await self.icms.assertion(self.cluster_id, assignment.instance_id, purpose)
        return (await self.ess.read(path, assertion.token)).data
