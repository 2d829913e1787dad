"""The embedded vault: one JSON file that only its owner can read."""

import asyncio
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from fnplane_contracts.errors import Unavailable
from fnplane_core.files import write_atomically
from fnplane_core.vault.interface import VaultEntry

_CONTENT = TypeAdapter(dict[str, VaultEntry])


class FileVault:
    """A `Vault` in a local JSON file. A file lock makes writes safe between processes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    async def read(self, name: str) -> VaultEntry | None:
        return self._load().get(name)

    async def write(self, name: str, value: str, *, if_version: int) -> bool:
        try:
            return await asyncio.to_thread(self._write, name, value, if_version)
        except OSError as error:
            raise Unavailable(f"The key file {self.path.name} cannot be written: {error.strerror}.") from error

    async def names(self) -> list[str]:
        return sorted(self._load())

    async def close(self) -> None:
        """Do nothing, as the file is not kept open."""

    def _write(self, name: str, value: str, if_version: int) -> bool:
        with FileLock(f"{self.path}.lock"):
            entries = self._load()
            if (entries[name].version if name in entries else 0) != if_version:
                return False
            entries[name] = VaultEntry(value, if_version + 1)
            write_atomically(self.path, _CONTENT.dump_json(entries, indent=2).decode())
            return True

    def _load(self) -> dict[str, VaultEntry]:
        try:
            return _CONTENT.validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise Unavailable(f"The key file {self.path.name} cannot be read: {error.strerror}.") from error
        except ValidationError:
            # Do not chain the parser's error, which quotes the keys.
            raise Unavailable(f"The key file {self.path.name} is damaged; restore it from a backup.") from None
