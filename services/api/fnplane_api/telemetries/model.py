"""The telemetry model, and the rules for which signals and protocols each provider accepts."""

import re
from datetime import datetime
from uuid import UUID

import httpx2 as httpx

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.definitions import NamedSecret
from fnplane_contracts.errors import Invalid
from fnplane_contracts.telemetries import Signal, TelemetryDestination, TelemetryProtocol, TelemetryProvider
from fnplane_core.net.egress import EgressDenied, EgressGuard

_METRICS_ONLY_PROVIDERS = (TelemetryProvider.PROMETHEUS, TelemetryProvider.VICTORIAMETRICS)
_HTTP_ONLY_PROVIDERS = (*_METRICS_ONLY_PROVIDERS, TelemetryProvider.GRAFANA_CLOUD)
_OTLP_PROVIDERS = (*_HTTP_ONLY_PROVIDERS, TelemetryProvider.SERVICENOW, TelemetryProvider.OTEL_COLLECTOR)
_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:[1-9]\d{0,4})?(/[\w.~%:+=/-]*)?", re.ASCII | re.IGNORECASE)


class Telemetry(ExtensibleModel):
    """An OTLP endpoint that functions and tasks can send logs, metrics or traces to."""

    telemetry_id: UUID
    """The telemetry's id, by which functions and tasks refer to it."""
    name: str
    """The telemetry endpoint's name. It is taken from the `name` of the secret that was given for the endpoint."""
    endpoint: str
    """The URL of the OTLP endpoint."""
    protocol: TelemetryProtocol
    """The OTLP transport."""
    provider: TelemetryProvider
    """The kind of backend at the endpoint, such as `GRAFANA_CLOUD`. It determines how the credential is sent."""
    types: list[Signal]
    """The kinds of data that the endpoint accepts: `LOGS`, `METRICS` or `TRACES`."""
    created_at: datetime
    """When the telemetry was added."""

    @property
    def url(self) -> str:
        """The endpoint's base URL, without an OTLP signal path such as `/v1/logs`.

        A gRPC endpoint that is a bare `host:port` uses TLS, as is usual for gRPC.
        """
        is_bare = self.protocol is TelemetryProtocol.GRPC and "://" not in self.endpoint
        return re.sub(r"/v1/(logs|metrics|traces)$", "", ("https://" * is_bare + self.endpoint).rstrip("/"))

    def destination(self, secret: NamedSecret) -> TelemetryDestination:
        """Combine this endpoint and its credential into the object that is stored in `ess`, the secret store.

        Raise `Invalid` if the credential has the wrong format for the endpoint's provider.
        """
        destination = TelemetryDestination(
            name=secret.name, url=self.url, protocol=self.protocol, provider=self.provider, value=secret.value
        )
        try:
            destination.auth_headers()
        except ValueError as error:
            raise Invalid(f"secret.value: for {self.provider} it {error}.") from None
        return destination


def validate(telemetry: Telemetry, egress_guard: EgressGuard) -> None:
    """Raise `Invalid` if the telemetry's provider, signals, protocol or endpoint is not allowed.

    The endpoint is neither contacted nor resolved, because it may be reachable only from the clusters.
    """
    provider, is_grpc = telemetry.provider, telemetry.protocol is TelemetryProtocol.GRPC
    if provider not in _OTLP_PROVIDERS:
        raise Invalid(
            f"provider: {provider} is reached through a collector. Run an OpenTelemetry Collector that exports to it, "
            f"and register that as {TelemetryProvider.OTEL_COLLECTOR}."
        )
    if provider in _METRICS_ONLY_PROVIDERS and telemetry.types != [Signal.METRICS]:
        raise Invalid(f"types: {provider} takes only METRICS.")
    if provider in _HTTP_ONLY_PROVIDERS and is_grpc:
        raise Invalid(f"protocol: {provider} takes OTLP only over HTTP.")
    url = _parse_url(telemetry.url)
    if is_grpc and url.path != "/":
        raise Invalid("endpoint: a GRPC endpoint has no path.")
    try:
        egress_guard.check(url.host, url.port or (443 if url.scheme == "https" else 80))
    except EgressDenied as error:
        raise Invalid(f"endpoint: {error}") from None


def with_telemetry(telemetries: list[Telemetry], telemetry: Telemetry) -> list[Telemetry]:
    """Return the list with `telemetry` added. An existing entry with the same id is replaced.

    Raise `Invalid` if another entry has the same name.
    """
    if any(other.name == telemetry.name and other.telemetry_id != telemetry.telemetry_id for other in telemetries):
        raise Invalid(f"secret.name: there is already a telemetry named {telemetry.name}.")
    return list({other.telemetry_id: other for other in (*telemetries, telemetry)}.values())


def _parse_url(text: str) -> httpx.URL:
    try:
        if _URL.fullmatch(text) and (url := httpx.URL(text)).host and (url.port or 0) <= 65535:
            return url
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise Invalid("endpoint: must be an http:// or https:// URL with no user name, password or query.")
