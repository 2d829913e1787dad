"""The settings of a server process's ports, and the code that binds and serves those ports."""

import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, IPvAnyNetwork, model_validator
from pydantic_settings import NoDecode
from starlette.types import ASGIApp

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.hosts import is_loopback
from fnplane_core.clients.settings import ClientSettings
from fnplane_core.loops import background, repeat
from fnplane_core.server.draining import DrainState
from fnplane_core.server.listeners import Http2Port, bind, serving
from fnplane_core.server.proxies import behind_proxies
from fnplane_core.server.tls import ReloadingCertificate
from fnplane_core.service.metrics_routes import only_metrics
from fnplane_core.settings import split_commas

log = logging.getLogger(__name__)

Listen = Callable[[str, int, str], AbstractContextManager[socket.socket]]
"""A function that opens a listening socket, given a host, a port and the option that sets the port."""

_DEFAULT_GRPC_PORT = 10081


class ListenSettings(ClientSettings):
    """The settings for the ports that a server listens on."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8080, ge=0, le=65535)
    """The main port. 0 selects any free port."""
    grpc_port: int | None = Field(None, ge=0, le=65535)
    """The gRPC and WebSocket port of `fnplane up` or `invocation`.

    The default is 10081 or, if that is taken, a free port.
    """
    workers: int | None = Field(None, ge=1, le=64)
    """How many replicas of `invocation` to run as processes that share the ports, from 1 to 64.

    It is for `fnplane up` and `fnplane serve invocation`, which by default are one process each.
    """
    metrics_port: int | None = Field(None, ge=1, le=65535)
    """A second port that serves only `/metrics`, without authentication or TLS.

    Keep it unreachable for fnplane's users.
    """
    domain: str | None = Field(None, pattern=r"^[A-Za-z0-9.-]+$")
    """The host name by which other machines reach this one. The default depends on `FNPLANE_HOST`."""
    tls_cert: Path | None = None
    """The PEM certificate with which to serve TLS. It is reloaded when it changes."""
    tls_key: Path | None = None
    """The PEM private key of the TLS certificate."""
    tls_grpc_only: bool = False
    """Serve TLS only on the gRPC port, for an `invocation` service whose main port is behind a gateway."""
    trusted_proxies: Annotated[tuple[IPvAnyNetwork, ...], NoDecode, BeforeValidator(split_commas)] = ()
    """The addresses or networks, separated by commas, whose `X-Forwarded-*` headers the main port believes.

    For a service behind the gateway, this must include the gateway.
    """
    proxy_hops: int = Field(1, ge=1, le=16)
    """How many proxies in a row append to `X-Forwarded-For`. The caller's address is that many entries from its end."""
    shutdown_seconds: int = Field(120, ge=0)
    """How many seconds open requests may delay a shutdown."""
    client_timeout_seconds: int = Field(60, ge=1)
    """Seconds that a client may take to send headers, or may stall a request or response body."""

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("--tls-cert and --tls-key go together.")
        if not (is_loopback(self.host) or self._main_port_uses_tls or self.allow_plaintext):
            raise ValueError(
                f"On {self.host}, credentials would cross the network in clear. "
                "Give --tls-cert and --tls-key, or --allow-plaintext."
            )
        return self

    @property
    def _main_port_uses_tls(self) -> bool:
        return bool(self.tls_cert) and not self.tls_grpc_only

    @cached_property
    def certificate(self) -> ReloadingCertificate | None:
        return ReloadingCertificate(self.tls_cert, self.tls_key) if self.tls_cert and self.tls_key else None

    @property
    def public_host(self) -> str:
        """The host by which others reach this process, with brackets if it is an IPv6 address."""
        host = self.domain or {"127.0.0.1": "localhost"}.get(self.host, self.host)
        return socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host

    def url_of(self, listener: socket.socket, *, grpc: bool = False) -> str:
        """Return the URL at which clients reach a listening socket. Set `grpc` if the socket is the gRPC port's."""
        secure = self.tls_cert if grpc else self._main_port_uses_tls
        return f"{'https' if secure else 'http'}://{self.public_host}:{listener.getsockname()[1]}"

    @contextmanager
    def listening_for_grpc(self, listen: Listen = bind) -> Iterator[socket.socket]:
        """Open the gRPC port with `listen`, and yield the socket.

        If the user chose the port, it is an error for that port to be taken. If the default port is taken, or the main
        port is 0, any free port is used instead, so that a second control plane or replica can start on the same
        machine.
        """
        with ExitStack() as stack:
            listener = None
            if self.grpc_port is None and self.port != 0:
                try:
                    listener = stack.enter_context(listen(self.host, _DEFAULT_GRPC_PORT, "--grpc-port"))
                except Misconfigured:
                    log.warning(
                        "Port %d is taken, so gRPC gets a free one. --grpc-port chooses it.", _DEFAULT_GRPC_PORT
                    )
            yield listener or stack.enter_context(listen(self.host, self.grpc_port or 0, "--grpc-port"))

    @asynccontextmanager
    async def serving(
        self,
        app: ASGIApp,
        listener: socket.socket,
        grpc: tuple[ASGIApp, socket.socket] | None,
        drain: DrainState,
        *,
        lame_duck: int = 0,
    ) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Serve `app` on the main port, and also serve the gRPC and metrics ports if there are any.

        Yield an async function that drains the server: it lets open requests finish before shutdown.
        """
        async with (
            self.reloading_certificate(),
            self.serving_metrics(app),
            self.serving_ports(app, listener, grpc, drain, lame_duck) as drain_now,
        ):
            yield drain_now

    def serving_ports(
        self,
        app: ASGIApp,
        listener: socket.socket,
        grpc: tuple[ASGIApp, socket.socket] | None,
        drain: DrainState,
        lame_duck: int = 0,
    ) -> AbstractAsyncContextManager[Callable[[], Awaitable[None]]]:
        """Serve only the main port and the gRPC port, as `serving` does."""
        certificate = self.certificate
        tls = certificate.context if certificate else None
        return serving(
            behind_proxies(app, self.trusted_proxies, self.proxy_hops),
            listener,
            tls if self._main_port_uses_tls else None,
            grace=self.shutdown_seconds,
            lame_duck=lame_duck,
            client_timeout=self.client_timeout_seconds,
            http2=Http2Port(*grpc, tls) if grpc else None,
            drain=drain,
        )

    def reloading_certificate(self) -> AbstractAsyncContextManager[None]:
        """Reload the TLS certificate, if there is one, whenever its files change during the block."""
        certificate = self.certificate
        return background(*([repeat("Reloading the certificate", certificate.reload, every=1)] if certificate else []))

    @asynccontextmanager
    async def serving_metrics(self, app: ASGIApp) -> AsyncIterator[None]:
        """Serve `app`'s metrics on the metrics port, if there is one."""
        async with AsyncExitStack() as stack:
            if self.metrics_port:
                listener = stack.enter_context(bind(self.host, self.metrics_port, "FNPLANE_METRICS_PORT"))
                await stack.enter_async_context(serving(only_metrics(app), listener, None, grace=1))
            yield
