"""Request and response models of the telemetry routes."""

import json
from typing import Annotated

from pydantic import AfterValidator, Field

from fnplane_api.telemetries.model import Telemetry
from fnplane_core.definitions import NamedSecret
from fnplane_core.telemetries import Provider, Signal, Transport
from fnplane_core.wire import Wire

_VALUE_BYTES = 8 * 1024


def _fits_a_header(secret: NamedSecret) -> NamedSecret:
    if len(json.dumps(secret.value)) > _VALUE_BYTES:
        raise ValueError(f"its value can hold {_VALUE_BYTES} bytes")
    return secret


class NewSecret(Wire):
    secret: Annotated[NamedSecret, AfterValidator(_fits_a_header)]
    """The endpoint's credential, with a value of at most 8 KiB. Its name becomes the telemetry's name."""


class NewTelemetry(NewSecret):
    endpoint: Annotated[str, Field(max_length=2048)]
    """The URL of the OTLP endpoint. For gRPC, a bare `host:port` uses TLS."""
    protocol: Transport
    """The OTLP transport."""
    provider: Provider
    """The service behind the endpoint, which determines how the secret is used."""
    types: Annotated[list[Signal], Field(min_length=1)]
    """The signals that the endpoint accepts."""


class OneTelemetry(Wire):
    telemetry: Telemetry
    """The telemetry, without its secret value."""


class TelemetryList(Wire):
    telemetries: list[Telemetry]
    """The account's telemetries, without their secret values."""
