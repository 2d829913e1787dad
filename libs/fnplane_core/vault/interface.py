"""The interface that a vault backend implements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class VaultEntry:
    """A value in the vault, and its version, which starts at 1 and grows with each write."""

    value: str = field(repr=False)
    version: int


class Vault(Protocol):
    """Stores versioned strings under names of the form `<service>/<entry>`.

    Every method raises `Unavailable` if the vault is down or sealed.
    """

    async def read(self, name: str) -> VaultEntry | None: ...

    async def write(self, name: str, value: str, *, if_version: int) -> bool:
        """Write an entry only if its current version is `if_version`. Return whether it was written.

        Pass 0 to create an entry that must not exist yet.
        """

    async def names(self) -> list[str]:
        """Return the names of all entries, sorted."""

    async def close(self) -> None: ...


async def read_or_create(vault: Vault, name: str, create: Callable[[], str]) -> VaultEntry:
    """Return an entry, creating it first if it is missing. Processes that race here all get the same entry."""
    while (entry := await vault.read(name)) is None:
        await vault.write(name, create(), if_version=0)
    return entry
