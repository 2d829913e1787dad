"""Sends one OTLP request, over HTTP or gRPC, to an endpoint that may be slow, broken or hostile."""

import asyncio
import gzip
import ssl

import httpx2 as httpx

from fnplane_contracts.telemetries import Signal, TelemetryDestination, TelemetryProtocol
from fnplane_core.net.egress import EgressDenied, EgressGuard
from fnplane_core.net.egress_http import guarded_client

_TIMEOUT_SECONDS = 10
_MAX_RESPONSE_BYTES = 64 * 1024
_GRPC_SERVICES = {
    Signal.LOGS: "logs.v1.LogsService",
    Signal.METRICS: "metrics.v1.MetricsService",
    Signal.TRACES: "trace.v1.TraceService",
}
_BAD_BATCH_STATUSES, _BAD_BATCH_GRPC_STATUS = (400, 413, 422), 3


class ExportError(Exception):
    """An OTLP request failed. The message never quotes the endpoint's response, which could echo the credential."""

    def __init__(self, reason: str, *, is_permanent: bool = False) -> None:
        super().__init__(reason)
        self.is_permanent = is_permanent
        """Whether the endpoint would reject the same batch again."""


class OtlpChannel:
    """Sends one kind of an instance's telemetry (logs, metrics or traces) over OTLP.

    Each channel has its own HTTP clients, and shares no connection with another channel.
    """

    def __init__(self, signal: Signal, egress_guard: EgressGuard) -> None:
        self._signal = signal
        self._clients = {
            transport: guarded_client(egress_guard, http2=transport is TelemetryProtocol.GRPC)
            for transport in TelemetryProtocol
        }

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def send(self, destination: TelemetryDestination, body: bytes) -> None:
        """Send one encoded batch of logs, metrics or spans to `destination`. Raise `ExportError` if that fails."""
        request = self._send_grpc if destination.protocol is TelemetryProtocol.GRPC else self._send_http
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await request(destination, body)
        except ExportError:
            raise
        except EgressDenied as error:
            raise ExportError(str(error).removesuffix(".")) from None
        except (TimeoutError, httpx.TimeoutException):
            raise ExportError("it does not answer in time") from None
        except httpx.ConnectError as error:
            raise ExportError(_describe_connect_error(error)) from None
        except Exception:  # The HTTP/2 client raises many exception types that it does not wrap.
            raise ExportError(f"it broke off, or does not speak {destination.protocol}") from None

    async def _send_http(self, destination: TelemetryDestination, body: bytes) -> None:
        headers = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}
        await self._post(destination, f"/v1/{self._signal.lower()}", headers, gzip.compress(body, 1))

    async def _send_grpc(self, destination: TelemetryDestination, body: bytes) -> None:
        """Send a batch of telemetry as a unary gRPC call. Raises `ExportError` if the call fails.

        The call is made with a plain HTTP client, which cannot read the HTTP trailers where gRPC normally puts its
        status. The call therefore counts as successful if the response has a gRPC message in its body, and no error
        status in its headers.
        """
        path = f"/opentelemetry.proto.collector.{_GRPC_SERVICES[self._signal]}/Export"
        headers = {"content-type": "application/grpc", "te": "trailers"}
        response_headers, size = await self._post(destination, path, headers, b"\0" + len(body).to_bytes(4) + body)
        if status := int(response_headers.get("grpc-status", "0")[:2]):
            raise ExportError(f"it answers with gRPC status {status}", is_permanent=status == _BAD_BATCH_GRPC_STATUS)
        if not (size and response_headers.get("content-type", "").startswith("application/grpc")):
            raise ExportError("it gives no gRPC reply")

    async def _post(
        self, destination: TelemetryDestination, path: str, headers: dict[str, str], body: bytes
    ) -> tuple[httpx.Headers, int]:
        """Send a POST, and return the response's headers and body size.

        Raises `ExportError` unless the status is 2xx.

        The body is neither kept nor decompressed, and redirects are not followed.
        """
        headers, size = headers | {"user-agent": "fnplane"} | destination.auth_headers(), 0
        client = self._clients[destination.protocol]
        async with client.stream("POST", destination.url + path, headers=headers, content=body) as response:
            if not response.is_success:
                status = response.status_code
                raise ExportError(f"it answers with status {status}", is_permanent=status in _BAD_BATCH_STATUSES)
            async for chunk in response.aiter_raw():
                if (size := size + len(chunk)) > _MAX_RESPONSE_BYTES:
                    break
        return response.headers, size


def _describe_connect_error(error: BaseException | None) -> str:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return "it does not speak TLS" if error else "it cannot be resolved, or takes no connection"
