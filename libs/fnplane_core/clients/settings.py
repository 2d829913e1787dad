"""The settings for a process's outbound connections, and the HTTP client that they configure."""

import ssl
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated

import httpx2 as httpx
from pydantic import AfterValidator

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.hosts import is_exposed
from fnplane_core.clients.transports import DeferredTransport, ReplicaTransport
from fnplane_core.net.trust import ReloadingTrustContext
from fnplane_core.settings import Settings
from fnplane_core.warmup import postpone

_TIMEOUT = httpx.Timeout(8, connect=2)


def _validate_origins(urls: str) -> str:
    for text in urls.split(","):
        try:
            url = httpx.URL(text)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.raw_path != b"/":
            raise ValueError("must look like https://HOST[:PORT]")
    return urls


Origins = Annotated[str, AfterValidator(_validate_origins)]
"""A setting that holds one URL without a path, or several with commas between them."""


class ClientSettings(Settings):
    """The TLS settings for outbound connections."""

    ca_file: Path | None = None
    """A PEM file of CA certificates to trust instead of the system's.

    It is read again for each new connection. If it becomes invalid, that is logged and the last valid version stays in
    use.
    """
    allow_plaintext: bool = False
    """Allow traffic without TLS on addresses other than loopback."""

    @cached_property
    def trust(self) -> ssl.SSLContext:
        """The TLS context that trusts the CAs in `ca_file` or, without that file, the system's CAs."""
        return ReloadingTrustContext(self.ca_file, "--ca-file") if self.ca_file else ssl.create_default_context()

    def require_tls(self, setting: str, urls: str) -> None:
        """Raise `Misconfigured` if any of the URLs is plaintext to another machine, unless plaintext is allowed."""
        if not self.allow_plaintext and any(map(is_exposed, urls.split(","))):
            raise Misconfigured(
                f"{setting}: credentials would cross the network in clear. Use TLS, or --allow-plaintext."
            )

    def http_client(self, services: Mapping[str, str | httpx.AsyncBaseTransport]) -> httpx.AsyncClient:
        """Return an HTTP client that reaches each service at `http://<service name>`.

        `services` maps each name to a transport, or to the comma-separated URLs of the service's replicas.
        """
        if self.ca_file:
            _ = self.trust  # Refuse an unusable file now, and not at the first request.
        network = DeferredTransport(self._open_network)
        postpone(network.open)
        mounts = {
            f"http://{name}": ReplicaTransport(target.split(","), network) if isinstance(target, str) else target
            for name, target in services.items()
        }
        return httpx.AsyncClient(transport=network, mounts=mounts, timeout=_TIMEOUT, trust_env=False)

    def _open_network(self) -> httpx.AsyncBaseTransport:
        """Return the transport to other machines. It is slow to import and create, and `up` starts without it."""
        from fnplane_core.net.uvloop_resets import report_early_resets

        report_early_resets()
        return httpx.AsyncHTTPTransport(verify=self.trust, limits=httpx.Limits(max_keepalive_connections=32))
