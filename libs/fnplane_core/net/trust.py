"""The certificate authorities that a TLS client trusts, which are reread from their file for each new connection."""

import logging
import ssl
from pathlib import Path
from typing import Any, Self

from fnplane_contracts.errors import Misconfigured

log = logging.getLogger(__name__)


class ReloadingTrustContext(ssl.SSLContext):
    """A client TLS context that follows changes to a CA bundle file.

    An `SSLContext` can gain authorities but never lose one, so this class builds a new context when the file changes,
    and hands each new connection to it. Open connections are unaffected.

    The constructor raises `Misconfigured` if the file is invalid. If the file becomes invalid later, a warning is
    logged and the last good bundle stays in use.
    """

    def __new__(cls, file: Path, setting: str) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, file: Path, setting: str) -> None:
        self._file, self._setting = file.absolute(), setting
        self._last_warning = ""
        self._last_good = self._load(self._read())

    def bundle(self) -> str:
        """Return the PEM text of the current CA bundle."""
        return self._current()[0]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._current()[1].wrap_bio(*arguments, **options)

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return self._current()[1].wrap_socket(*arguments, **options)

    def _current(self) -> tuple[str, ssl.SSLContext]:
        try:
            if (bundle := self._read()) != self._last_good[0]:
                self._last_good = self._load(bundle)
                log.info("Reloaded the authorities in %s", self._file)
            self._last_warning = ""
        except Misconfigured as error:
            if self._last_warning != str(error):
                self._last_warning = str(error)
                log.warning("%s The last good authorities stay in use.", error)
        return self._last_good

    def _read(self) -> str:
        try:
            return self._file.read_text(encoding="ascii", errors="ignore")  # Only comments can be non-ASCII.
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def _load(self, bundle: str) -> tuple[str, ssl.SSLContext]:
        try:
            return bundle, ssl.create_default_context(cadata=bundle or "\n")  # Empty would load the system's CAs.
        except ssl.SSLError:
            raise self._unusable("it is not a whole bundle of PEM certificates") from None

    def _unusable(self, reason: str | None) -> Misconfigured:
        return Misconfigured(f"{self._setting} {self._file} cannot be used: {reason}.")
