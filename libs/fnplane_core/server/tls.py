"""A server's TLS certificate, which is reloaded when its files change."""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path

from fnplane_contracts.errors import Misconfigured

log = logging.getLogger(__name__)


class ReloadingCertificate:
    """Provides a server's TLS context, whose certificate and key can be reloaded from their files.

    The context offers HTTP/2 and HTTP/1.1 through ALPN.
    """

    def __init__(self, cert_file: Path, key_file: Path) -> None:
        self.cert_file = cert_file.absolute()
        self.key_file = key_file.absolute()
        self.on_reload: list[Callable[[], None]] = []
        self._last_fingerprint = self._fingerprint()
        self._current = self._load()
        self.context = self._load()
        # Each handshake switches to the newest loaded context, so a bad reload never alters one that is in use.
        self.context.sni_callback = self._use_current

    async def reload(self) -> None:
        """Reload the certificate and key if their files changed.

        If they are invalid, log that and keep the old pair.
        """
        previous, self._last_fingerprint = self._last_fingerprint, self._fingerprint()
        if self._last_fingerprint == previous:
            return
        try:
            self._current = self._load()
        except Misconfigured as error:
            log.warning("%s The last good certificate stays in use.", error)
            return
        log.info("Reloaded the certificate %s", self.cert_file)
        for notify in self.on_reload:
            notify()

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current

    def _fingerprint(self) -> list[tuple[int, int, int]]:
        stats = [path.stat() for path in (self.cert_file, self.key_file) if path.exists()]
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        # A session ticket that arrives during the first write hangs clients that read in another thread, such as
        # `websockets`.
        context.num_tickets = 0
        try:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            reason = (
                "they are not a certificate and its unencrypted key"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise Misconfigured(
                f"--tls-cert {self.cert_file} and --tls-key {self.key_file} cannot be used: {reason}."
            ) from None
        return context
