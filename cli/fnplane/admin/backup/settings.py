"""The settings that `fnplane backup` and `fnplane restore` share.

They locate the store, the vault and the blobs (stored files), and give the backup's passphrase.
"""

import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from getpass import getpass
from pathlib import Path

from pydantic import Field, SecretStr

from fnplane_contracts import local_paths
from fnplane_contracts.errors import Misconfigured
from fnplane_core import datadir
from fnplane_core.telemetry import TelemetrySettings, telemetry
from fnplane_launcher.backends import COMMAND_TIMEOUT, Backends, BackendSettings


class BackupSettings(BackendSettings, TelemetrySettings):
    """The settings of `fnplane backup` and `fnplane restore`."""

    data_dir: Path = Field(default_factory=lambda: local_paths.default_data_dir(os.environ))
    """The data directory of `fnplane up`, which holds the embedded store, vault and blobs."""
    blobs: str | None = None
    """Where bundles, large results, assets and task results are kept. The default is `blobs` in the data directory."""
    passphrase: SecretStr | None = None
    """The passphrase that encrypts the backup. If unset, the command prompts for it."""

    @property
    def blob_location(self) -> str:
        return self.blobs or str(self.data_dir / "blobs")

    @property
    def is_embedded(self) -> bool:
        """Whether the store or the vault is in the data directory."""
        return self.store is None or self.vault is None

    def obtain_passphrase(self, *, confirm: bool = False) -> str:
        """Return the configured passphrase, or prompt for one on the terminal."""
        if self.passphrase:
            return self.passphrase.get_secret_value()
        if not (sys.stdin and sys.stdin.isatty()):
            raise Misconfigured("A passphrase is needed: set FNPLANE_PASSPHRASE, or run this on a terminal.")
        # With the event loop's signal handler, Ctrl-C would have no effect until the prompt returned.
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
    async def open_backends(
        self, command: str, *, exclusive: bool, writes_blobs: bool = False
    ) -> AsyncIterator[Backends]:
        """Open the store and the vault.

        If `exclusive` is true and the command uses the data directory, also lock that directory, so that `fnplane up`
        cannot use it meanwhile.
        """
        # `up` locks its directory even when the store and vault are external, so lock one that the user named.
        is_explicit = "data_dir" in self.model_fields_set and self.data_dir.is_dir()
        is_used = self.is_embedded or is_explicit or (writes_blobs and not self.blobs)
        lock = datadir.lock_data_dir(self.data_dir) if exclusive and is_used else nullcontext()
        with telemetry(f"fnplane-{command}", self), lock:
            async with Backends(self, command, self.data_dir, timeout=COMMAND_TIMEOUT) as backends:
                yield backends
