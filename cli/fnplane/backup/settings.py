"""What both commands need: the backends, the blob location and the passphrase."""

import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from getpass import getpass
from pathlib import Path

from pydantic import Field, SecretStr

from fnplane import datadir
from fnplane.backends import Backends, BackendSettings
from fnplane_core.errors import Misconfigured
from fnplane_core.service.telemetry import TelemetrySettings, telemetry


class BackupSettings(BackendSettings, TelemetrySettings):
    data_dir: Path = Field(default_factory=datadir.default_data_dir)
    blobs: str | None = None
    passphrase: SecretStr | None = None

    @property
    def blob_location(self) -> str:
        return self.blobs or str(self.data_dir / "blobs")

    @property
    def is_embedded(self) -> bool:
        return self.store is None or self.vault is None

    def obtain_passphrase(self, *, confirm: bool = False) -> str:
        if self.passphrase:
            return self.passphrase.get_secret_value()
        if not (sys.stdin and sys.stdin.isatty()):
            raise Misconfigured("A passphrase is needed: set FNPLANE_PASSPHRASE, or run this on a terminal.")
        # The event loop's own handler would leave Ctrl-C waiting for the prompt to return.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            passphrase = getpass("Passphrase: ")
            if confirm and getpass("Again: ") != passphrase:
                raise Misconfigured("The two passphrases differ.")
            return passphrase
        except EOFError:
            raise Misconfigured("No passphrase was typed.") from None
        finally:
            signal.signal(signal.SIGINT, handler)

    @asynccontextmanager
    async def backends(self, command: str, *, exclusive: bool, makes_blobs: bool = False) -> AsyncIterator[Backends]:
        """Open the backends. If `exclusive`, also keep `up` out of the data directory."""
        # An `up` holds its directory even when both its backends are elsewhere.
        named = "data_dir" in self.model_fields_set and self.data_dir.is_dir()
        is_used = self.is_embedded or named or (makes_blobs and not self.blobs)
        lock = datadir.holding(self.data_dir) if exclusive and is_used else nullcontext()
        with telemetry(f"fnplane-{command}", self), lock:
            async with Backends(self, command, self.data_dir) as backends:
                yield backends
