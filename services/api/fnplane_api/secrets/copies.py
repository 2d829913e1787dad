"""Reads and changes a version's own copy of its secrets, which its instances read from `ess`."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from fnplane_api.secrets.model import differing_names
from fnplane_api.versions.store import FunctionVersion, VersionStore, secrets_path
from fnplane_contracts.errors import Conflict, Invalid, NotFound, Unavailable
from fnplane_contracts.secrets import MAX_SECRET_BYTES, NO_VERSION, SecretData, VersionedSecret, encoded_size
from fnplane_core.clients.ess import EssClient

_WRITE_ATTEMPTS = 20


def require_usable(version: FunctionVersion, values: SecretData) -> None:
    """Raise `Invalid` if an existing version could not run with these secrets."""
    if missing := version.definition.needed_secrets - values.keys():
        raise Invalid(
            f"Version {version.id} needs the secret {min(missing)}, which has been removed. "
            f"Set it with `fnplane secret set {version.definition.name} {min(missing)}`."
        )
    require_valid(version, values)


def require_valid(version: FunctionVersion, values: SecretData) -> None:
    """Raise `Invalid` if a version's secrets are too large, or do not provide its secret variables."""
    if encoded_size(values) > MAX_SECRET_BYTES:
        raise Invalid(f"secrets: a version's secrets can hold {MAX_SECRET_BYTES} bytes of JSON together.")
    try:
        version.definition.check_secret_values(values)
    except ValueError as error:
        raise Invalid(f"{error}.") from None


@dataclass(frozen=True)
class VersionCopies:
    """The versions' copies of their secrets.

    A change takes three writes. The first lists the changing names in the version's row, the second stores the values,
    and the third makes the instances pick them up. After a crash the names are still listed, so the next call of
    `change` makes the third write even if it finds the values in place.
    """

    store: VersionStore
    ess: EssClient
    on_change: Callable[[FunctionVersion], None]

    async def read(self, version: FunctionVersion) -> SecretData:
        stored = await self._latest(version)
        return stored.data if stored else {}

    async def history(self, version: FunctionVersion) -> list[VersionedSecret]:
        """Return the states of a version's secrets that `ess` still has, oldest first."""
        if not version.secrets_revision:
            return [latest] if (latest := await self._latest(version)) else []
        return await self.ess.history(secrets_path(version.function_id, version.id))

    async def change(self, version: FunctionVersion, change: Callable[[SecretData], Awaitable[SecretData]]) -> None:
        """Replace a version's secrets with the result of `change`. Nothing is written if they stay the same."""
        for _ in range(_WRITE_ATTEMPTS):
            version = await self.store.get(version.account, version.function_id, version.id)
            stored = await self._latest(version)
            before = stored.data if stored else {}
            after = await change(before)
            if names := differing_names(before, after):
                require_usable(version, after)
                version = await self._begin(version, names)
                try:
                    await self.ess.write(
                        secrets_path(version.function_id, version.id),
                        after,
                        if_version=stored.metadata.version if stored else NO_VERSION,
                    )
                except Conflict:
                    continue
            # Any other listed name may belong to a writer that has yet to store its value, and which announces it then.
            if names := names or version.changing_secrets:
                self.on_change(await self.store.change(version, _announcing(names, after.keys())))
            return
        raise Unavailable("Too many writers are changing these secrets.")

    async def _begin(self, version: FunctionVersion, names: list[str]) -> FunctionVersion:
        return await self.store.change(
            version, lambda it: it.changed(changing_secrets=list(dict.fromkeys([*it.changing_secrets, *names])))
        )

    async def _latest(self, version: FunctionVersion) -> VersionedSecret | None:
        if version.has_secrets_file or version.changing_secrets:
            with suppress(NotFound):
                return await self.ess.read(secrets_path(version.function_id, version.id))
        return None


def _announcing(changed: list[str], present: Collection[str]) -> Callable[[FunctionVersion], FunctionVersion]:
    """Return the change to a version's row that makes its instances pick up the secrets named in `changed`.

    The instances are replaced if one of those is a variable, or if they were started without a secrets file.
    """

    def announce(version: FunctionVersion) -> FunctionVersion:
        pending = [name for name in version.changing_secrets if name not in changed]
        if not (present or version.has_secrets_file):
            return version.changed(changing_secrets=pending)
        names, deployment = dict.fromkeys([*version.secret_names, *changed]), version.deployment
        variables = version.definition.secret_environment or ()
        restarts = not version.has_secrets_file or any(name in variables for name in changed)
        return version.changed(
            secret_names=[name for name in names if name in present or name not in changed],
            changing_secrets=pending,
            secrets_revision=version.secrets_revision + 1,
            restart_revision=version.restart_revision + restarts,
            deployment=deployment and deployment.changed(generation=deployment.generation + 1),
        )

    return announce
