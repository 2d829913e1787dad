"""The destinations of a function's or task's logs, metrics and traces.

The `api` service writes each destination to `ess`, the secret store, and agents read it from there.
"""

import base64
import re
from contextlib import suppress
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import ConfigDict, Field, model_validator

from fnplane_contracts.base import ExtensibleModel, Number
from fnplane_contracts.enums import CaseInsensitiveEnum

_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")


class Signal(CaseInsensitiveEnum):
    """A kind of telemetry data."""

    LOGS = "LOGS"
    METRICS = "METRICS"
    TRACES = "TRACES"


class TelemetryProtocol(CaseInsensitiveEnum):
    """The protocol over which telemetry is exported."""

    HTTP = "HTTP"
    GRPC = "GRPC"


class TelemetryProvider(CaseInsensitiveEnum):
    """The kind of backend that receives telemetry, which decides how its credential is sent."""

    OTEL_COLLECTOR = "OTEL_COLLECTOR"
    GRAFANA_CLOUD = "GRAFANA_CLOUD"
    SERVICENOW = "SERVICENOW"
    PROMETHEUS = "PROMETHEUS"
    VICTORIAMETRICS = "VICTORIAMETRICS"
    SPLUNK = "SPLUNK"
    DATADOG = "DATADOG"
    KRATOS = "KRATOS"
    KRATOS_THANOS = "KRATOS_THANOS"
    TIMESTREAM = "TIMESTREAM"
    AZURE_MONITOR = "AZURE_MONITOR"


class Telemetries(ExtensibleModel):
    """The telemetry endpoints that a function or task exports to. At least one is required."""

    logs_telemetry_id: UUID | None = None
    """The id of the telemetry endpoint that receives logs."""
    metrics_telemetry_id: UUID | None = None
    """The id of the telemetry endpoint that receives metrics."""
    traces_telemetry_id: UUID | None = None
    """The id of the telemetry endpoint that receives traces."""
    traces_sample_ratio: Annotated[Number, Field(ge=0, le=1)] | None = None
    """The fraction of calls that are traced, from 0 to 1. By default, every call is traced.

    For a task, it is the probability that the task's run is traced.
    """

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        if not self.ids:
            raise ValueError("needs logsTelemetryId, metricsTelemetryId or tracesTelemetryId")
        if self.traces_sample_ratio is not None and not self.traces_telemetry_id:
            raise ValueError("tracesSampleRatio needs tracesTelemetryId")
        return self

    @property
    def ids(self) -> dict[Signal, UUID]:
        telemetry_ids = (self.logs_telemetry_id, self.metrics_telemetry_id, self.traces_telemetry_id)
        return {signal: id for signal, id in zip(Signal, telemetry_ids, strict=True) if id}

    @property
    def sample_ratio(self) -> float:
        return 1 if self.traces_sample_ratio is None else self.traces_sample_ratio

    def paths(self, account: str) -> list[str]:
        """Return the distinct paths in `ess` (the secret store) that hold these endpoints' URLs and credentials."""
        return list(dict.fromkeys(destination_path(account, id) for id in self.ids.values()))


def destination_path(account: str, id: UUID) -> str:
    """Return the path in `ess` (the secret store) that holds a telemetry endpoint's URL and credential.

    The path includes the account, and an instance may read only its own account's paths. A function that names another
    account's telemetry id therefore cannot read that account's endpoint.
    """
    return f"accounts/{account}/telemetries/{id}"


class TelemetryDestination(ExtensibleModel):
    """A telemetry endpoint and its credential.

    Both are stored in one secret, so that the credential can never be paired with a different URL.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    name: str
    """The name of this destination for logs, metrics or traces."""
    url: str
    """The URL to export to."""
    protocol: TelemetryProtocol
    """The protocol to export with."""
    provider: TelemetryProvider
    """The kind of backend at the URL."""
    value: Any = Field(repr=False)
    """The credential for the telemetry endpoint. Its format depends on the kind of backend (`provider`)."""

    def auth_headers(self) -> dict[str, str]:
        """Return the credential as HTTP headers.

        If the credential has the wrong format for the provider, raise a `ValueError` that describes the right format.
        """
        if self.provider is TelemetryProvider.SERVICENOW:
            return {"lightstep-access-token": _require_token(self.value, "an access token")}
        if self.provider is TelemetryProvider.GRAFANA_CLOUD:
            return {"authorization": _basic_authorization(self.value, "instanceId", "apiKey")}
        if isinstance(self.value, dict):
            return {"authorization": _basic_authorization(self.value, "username", "password")}
        token = _require_token(self.value, "a token, or an object with username and password")
        return {"authorization": token if " " in token else f"Bearer {token}"}


def basic_credentials(value: Any) -> list[str]:
    """Return the `Authorization: Basic` header values that can be built from a telemetry credential.

    Such a value reveals the password, so the agent masks these values in logs. The list is empty unless the credential
    has a user name and a password.
    """
    header_values = []
    for names in (("username", "password"), ("instanceId", "apiKey")):
        with suppress(ValueError):
            header_values.append(_basic_authorization(value, *names))
    return header_values


def _require_token(value: Any, description: str) -> str:
    if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value.strip())):
        raise ValueError(f"must be {description}, on one line of ASCII")
    return value.strip()


def _basic_authorization(value: Any, user: str, password: str) -> str:
    pair = [value.get(user), value.get(password)] if isinstance(value, dict) else [None]
    if not all(part and isinstance(part, str | int) for part in pair):
        raise ValueError(f"must be an object with {user} and {password}")
    return "Basic " + base64.b64encode(":".join(map(str, pair)).encode()).decode()
