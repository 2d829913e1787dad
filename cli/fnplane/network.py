"""How a process listens, and how it reaches others."""

import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

import httpx
from pydantic import AfterValidator, Field, model_validator
from starlette.types import ASGIApp

from fnplane_core.clients.replicas import Replicas
from fnplane_core.errors import Misconfigured
from fnplane_core.hosts import is_exposed, is_loopback
from fnplane_core.loops import background, repeat
from fnplane_core.service.draining import Drain
from fnplane_core.service.scraping import only_metrics
from fnplane_core.service.server import Http2Port, bind, serving
from fnplane_core.service.tls import Certificate
from fnplane_core.settings import Settings
from fnplane_core.trust import Trust

log = logging.getLogger(__name__)

_TIMEOUT = httpx.Timeout(8, connect=2)
_GRPC_PORT = 10081


def _origins(urls: str) -> str:
    for text in urls.split(","):
        try:
            url = httpx.URL(text)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.raw_path != b"/":
            raise ValueError("must look like https://HOST[:PORT]")
    return urls


Origins = Annotated[str, AfterValidator(_origins)]
"""One URL, or several with commas between."""


class ClientSettings(Settings):
    ca_file: Path | None = None
    allow_plaintext: bool = False

    @cached_property
    def trust(self) -> ssl.SSLContext:
        """The authorities in `ca_file` or, without one, the system's."""
        return Trust(self.ca_file, "--ca-file") if self.ca_file else ssl.create_default_context()

    def require_private(self, setting: str, urls: str) -> None:
        if not self.allow_plaintext and any(map(is_exposed, urls.split(","))):
            raise Misconfigured(
                f"{setting}: credentials would cross the network in clear. Use TLS, or --allow-plaintext."
            )

    def http_client(self, services: Mapping[str, str | httpx.AsyncBaseTransport]) -> httpx.AsyncClient:
        """Reaches each service at `http://<its name>`: through a transport, or at the URLs of its replicas."""
        network = httpx.AsyncHTTPTransport(verify=self.trust, limits=httpx.Limits(max_keepalive_connections=32))
        mounts = {
            f"http://{name}": Replicas(way.split(","), network) if isinstance(way, str) else way
            for name, way in services.items()
        }
        return httpx.AsyncClient(transport=network, mounts=mounts, timeout=_TIMEOUT, trust_env=False)


class ListenSettings(ClientSettings):
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    metrics_port: int | None = Field(None, ge=1, le=65535)
    """Serves `/metrics` with no credential and no TLS, so callers must have no way to it."""
    domain: str | None = Field(None, pattern=r"^[A-Za-z0-9.-]+$")
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_grpc_only: bool = False
    """The main port is behind a gateway, and only the gRPC port is reached directly."""
    shutdown_seconds: int = Field(120, ge=0)
    client_timeout_seconds: int = Field(60, ge=1)

    @model_validator(mode="after")
    def _is_private_off_loopback(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("--tls-cert and --tls-key go together.")
        if not (is_loopback(self.host) or self._secures_main_port or self.allow_plaintext):
            raise ValueError(
                f"On {self.host}, credentials would cross the network in clear. "
                "Give --tls-cert and --tls-key, or --allow-plaintext."
            )
        return self

    @property
    def _secures_main_port(self) -> bool:
        return bool(self.tls_cert) and not self.tls_grpc_only

    @cached_property
    def certificate(self) -> Certificate | None:
        return Certificate(self.tls_cert, self.tls_key) if self.tls_cert and self.tls_key else None

    @property
    def public_host(self) -> str:
        """The name by which others reach this process, ready for a URL."""
        host = self.domain or {"127.0.0.1": "localhost"}.get(self.host, self.host)
        return socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host

    def url_of(self, listener: socket.socket) -> str:
        port = listener.getsockname()[1]
        secure = self.tls_cert if port == (self.grpc_port or _GRPC_PORT) else self._secures_main_port
        return f"{'https' if secure else 'http'}://{self.public_host}:{port}"

    def grpc_listener(self) -> socket.socket:
        """A port that was asked for must be had. Otherwise a second plane or replica should start all the same."""
        if self.grpc_port is not None or self.port == 0:
            return bind(self.host, self.grpc_port or 0, "--grpc-port")
        try:
            return bind(self.host, _GRPC_PORT)
        except Misconfigured:
            log.warning("Port %d is taken, so gRPC gets a free one. --grpc-port chooses it.", _GRPC_PORT)
            return bind(self.host, 0, "--grpc-port")

    @asynccontextmanager
    async def serving(
        self,
        app: ASGIApp,
        listener: socket.socket,
        grpc: tuple[ASGIApp, socket.socket] | None,
        drain: Drain,
        *,
        lame_duck: int = 0,
    ) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        certificate = self.certificate
        upkeep = [repeat("Reloading the certificate", certificate.reload, every=1)] if certificate else []
        tls, http2_tls = (certificate.context, certificate.http2_context) if certificate else (None, None)
        async with (
            background(*upkeep),
            self._serving_metrics(app),
            serving(
                app,
                listener,
                tls if self._secures_main_port else None,
                grace=self.shutdown_seconds,
                lame_duck=lame_duck,
                patience=self.client_timeout_seconds,
                http2=Http2Port(*grpc, http2_tls) if grpc else None,
                drain=drain,
            ) as drain_now,
        ):
            yield drain_now

    @asynccontextmanager
    async def _serving_metrics(self, app: ASGIApp) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self.metrics_port:
                listener = stack.enter_context(bind(self.host, self.metrics_port, "FNPLANE_METRICS_PORT"))
                await stack.enter_async_context(serving(only_metrics(app), listener, None, grace=1))
            yield
