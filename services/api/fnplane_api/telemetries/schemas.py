"""Requests and replies of the telemetry routes."""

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


class NewTelemetry(NewSecret):
    endpoint: Annotated[str, Field(max_length=2048)]
    protocol: Transport
    provider: Provider
    types: Annotated[list[Signal], Field(min_length=1)]


class OneTelemetry(Wire):
    telemetry: Telemetry


class TelemetryList(Wire):
    telemetries: list[Telemetry]
