"""Sends one OTLP request, over HTTP or gRPC, to an endpoint that may be slow, broken or hostile."""

import asyncio
import gzip
import ssl

import httpx

from fnplane_core.outbound import Barred, Outbound
from fnplane_core.outbound_http import guarded_client
from fnplane_core.telemetries import Destination, Signal, Transport

_SECONDS = 10
_MOST_REPLY_BYTES = 64 * 1024
_GRPC_SERVICES = {
    Signal.LOGS: "logs.v1.LogsService",
    Signal.METRICS: "metrics.v1.MetricsService",
    Signal.TRACES: "trace.v1.TraceService",
}
_BAD_BATCH_STATUSES, _BAD_BATCH_GRPC = (400, 413, 422), 3


class Undelivered(Exception):
    """An OTLP request failed. The message never quotes the endpoint's response, which could echo the credential."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final
        """Whether the endpoint would reject the same batch again."""


class Channel:
    """The HTTP clients for one signal (logs, metrics or traces) of one instance. No connection is shared."""

    def __init__(self, signal: Signal, outbound: Outbound) -> None:
        self._signal = signal
        self._clients = {kind: guarded_client(outbound, http2=kind is Transport.GRPC) for kind in Transport}

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    async def send(self, destination: Destination, body: bytes) -> None:
        """Send one encoded batch to the destination. Raises `ExportError`."""
        request = self._by_grpc if destination.protocol is Transport.GRPC else self._by_http
        try:
            async with asyncio.timeout(_SECONDS):
                await request(destination, body)
        except Undelivered:
            raise
        except Barred as error:
            raise Undelivered(str(error).removesuffix(".")) from None
        except (TimeoutError, httpx.TimeoutException):
            raise Undelivered("it does not answer in time") from None
        except httpx.ConnectError as error:
            raise Undelivered(_why_unreachable(error)) from None
        except Exception:  # The HTTP/2 client raises many exception types that it does not wrap.
            raise Undelivered(f"it broke off, or does not speak {destination.protocol}") from None

    async def _by_http(self, destination: Destination, body: bytes) -> None:
        headers = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}
        await self._post(destination, f"/v1/{self._signal.lower()}", headers, gzip.compress(body, 1))

    async def _by_grpc(self, destination: Destination, body: bytes) -> None:
        """Send a batch as a unary gRPC call.

        The HTTP client hides trailers, so the result is inferred: an error has its status in the response headers or
        has no message, and a success has a message.
        """
        path = f"/opentelemetry.proto.collector.{_GRPC_SERVICES[self._signal]}/Export"
        headers = {"content-type": "application/grpc", "te": "trailers"}
        head, size = await self._post(destination, path, headers, b"\0" + len(body).to_bytes(4) + body)
        if status := int(head.get("grpc-status", "0")[:2]):
            raise Undelivered(f"it answers with gRPC status {status}", is_final=status == _BAD_BATCH_GRPC)
        if not (size and head.get("content-type", "").startswith("application/grpc")):
            raise Undelivered("it gives no gRPC reply")

    async def _post(
        self, destination: Destination, path: str, headers: dict[str, str], body: bytes
    ) -> tuple[httpx.Headers, int]:
        """Send a POST, and return the response's headers and body size.

        The body is neither kept nor decompressed, and redirects are not followed.
        """
        headers, size = headers | {"user-agent": "fnplane"} | destination.credential(), 0
        client = self._clients[destination.protocol]
        async with client.stream("POST", destination.url + path, headers=headers, content=body) as reply:
            if not reply.is_success:
                status = reply.status_code
                raise Undelivered(f"it answers with status {status}", is_final=status in _BAD_BATCH_STATUSES)
            async for chunk in reply.aiter_raw():
                if (size := size + len(chunk)) > _MOST_REPLY_BYTES:
                    break
        return reply.headers, size


def _why_unreachable(error: BaseException | None) -> str:
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return "it does not speak TLS" if error else "it cannot be resolved, or takes no connection"
