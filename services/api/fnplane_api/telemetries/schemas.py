"""Request and response models of the telemetry routes."""

import json
from typing import Annotated

from pydantic import AfterValidator, Field

from fnplane_api.telemetries.model import Telemetry
from fnplane_contracts.base import ApiModel
from fnplane_contracts.definitions import NamedSecret
from fnplane_contracts.telemetries import Signal, TelemetryProtocol, TelemetryProvider

_MAX_VALUE_BYTES = 8 * 1024


def _fits_a_header(secret: NamedSecret) -> NamedSecret:
    if len(json.dumps(secret.value)) > _MAX_VALUE_BYTES:
        raise ValueError(f"its value can hold {_MAX_VALUE_BYTES} bytes")
    return secret


class NewTelemetrySecret(ApiModel):
    secret: Annotated[NamedSecret, AfterValidator(_fits_a_header)]
    """The credential for the telemetry endpoint, as a name and a value of at most 8 KiB.

    The telemetry is given the same name as this credential.
    """


class NewTelemetry(NewTelemetrySecret):
    endpoint: Annotated[str, Field(max_length=2048)]
    """The URL of the OTLP endpoint. For gRPC, a bare `host:port` uses TLS."""
    protocol: TelemetryProtocol
    """The OTLP transport."""
    provider: TelemetryProvider
    """The kind of monitoring system that receives the data. It determines how the credential is sent.

    Only `OTEL_COLLECTOR`, `GRAFANA_CLOUD`, `SERVICENOW`, `PROMETHEUS` and `VICTORIAMETRICS` are accepted. To reach
    another system, add an OpenTelemetry Collector that exports to it.
    """
    types: Annotated[list[Signal], Field(min_length=1)]
    """The kinds of data that the endpoint accepts: `LOGS`, `METRICS` or `TRACES`."""


class TelemetryResponse(ApiModel):
    telemetry: Telemetry
    """The telemetry, without its secret value."""


class TelemetryList(ApiModel):
    telemetries: list[Telemetry]
    """The account's telemetries, without their secret values."""
