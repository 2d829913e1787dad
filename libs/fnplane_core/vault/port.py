"""What a backend of the vault must do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Entry:
    value: str = field(repr=False)
    version: int


class Vault(Protocol):
    """Texts under names like `service/what`. Every method raises `Unavailable` if the vault is down or sealed."""

    async def read(self, name: str) -> Entry | None: ...

    async def write(self, name: str, value: str, *, if_version: int) -> bool:
        """Write if the entry is still at that version, or with 0 if there is none. Otherwise return False."""

    async def names(self) -> list[str]:
        """Every name, sorted."""

    async def close(self) -> None: ...


async def read_or_create(vault: Vault, name: str, create: Callable[[], str]) -> Entry:
    """Of several processes that start together, one creates the entry and all return the same."""
    while (entry := await vault.read(name)) is None:
        await vault.write(name, create(), if_version=0)
    return entry
