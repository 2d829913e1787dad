"""Starts `fnplane operator`, the Kubernetes operator that `fnplane cluster install` deploys."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from pydantic import Field

import fnplane_operator.app
from fnplane_core.clients.settings import ClientSettings
from fnplane_core.server.listeners import bind, serving, stop_requested
from fnplane_core.service import ServiceSettings, Wiring
from fnplane_core.service.metrics_routes import on_private_port
from fnplane_core.settings import load
from fnplane_core.telemetry import TelemetrySettings, telemetry
from fnplane_launcher.cluster.connection_settings import no_backend


class OperatorSettings(ServiceSettings, ClientSettings, TelemetrySettings):
    """The settings of `fnplane operator`."""

    host: str = "127.0.0.1"
    """The address on which to serve probes and metrics."""
    port: int = Field(8000, ge=0, le=65535)
    """The port on which to serve probes and metrics."""


async def run(options: Mapping[str, Any]) -> None:
    """Run the operator until it receives a stop signal."""
    settings, stop = load(OperatorSettings, **options), stop_requested()
    with telemetry("fnplane-operator", settings), closing(bind(settings.host, settings.port)) as listener:
        async with (
            settings.http_client({}) as http,
            fnplane_operator.app.start(settings, Wiring(no_backend, no_backend, no_backend, http)) as app,
            serving(on_private_port(app), listener, None, grace=1),
        ):
            await stop.wait()
