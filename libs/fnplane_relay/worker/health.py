"""Runs a function instance's HTTP or gRPC health check."""

import asyncio
import time
from contextlib import suppress

from fnplane_contracts.launches import HealthCheck
from fnplane_relay.protocol.http1_client import ConnectionBroken, ConnectionPool

_CHECK_INTERVAL_SECONDS = 10.0
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.002, 0.5
_waiting: set["HealthChecker"] = set()
"""The checkers in this process whose functions are not healthy yet."""
_UNKNOWN_HOST = b"fnplane.invalid"


class HealthChecker:
    """Probes one instance. After a failed check, `failure_reason` says why it failed."""

    def __init__(self, host: str, port: int, check: HealthCheck) -> None:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._target = address if check.grpc else f"http://{address}{check.uri}"
        self._name = f"the gRPC health check at {address}" if check.grpc else f"GET {self._target}"
        self.failure_reason = f"{self._name} has not answered yet"
        self.status: int | str | None = None
        """The HTTP status or gRPC serving status that the last check got, or None if it got no response."""
        self.is_unreachable = False
        """Whether the last check's connection was refused, or broke before a response."""
        self.server = b""
        """The `Server` header of the last response."""
        self.port = port
        self.checks = 0
        self._address = (host, port)
        self._pool = ConnectionPool(host, port)
        self._host = f"{host}:{port}".encode()
        self._check = check
        self._connect_failed = asyncio.Event()

    async def wait_until_healthy(self) -> None:
        """Repeat the health check until it passes.

        Checks are frequent at first, so that a function that starts quickly gets calls without delay. They slow down to
        twice a second, as in NVCF. They also slow down while many functions are starting, which need the CPU.
        """
        started_at = time.monotonic()
        _waiting.add(self)
        try:
            while not await self.check_once():  # A function cannot signal that it is ready.
                pause = max(_MIN_PAUSE_SECONDS * len(_waiting), (time.monotonic() - started_at) / 50)
                await asyncio.sleep(min(_MAX_PAUSE_SECONDS, pause))
        finally:
            _waiting.discard(self)
        self._connect_failed.clear()

    async def wait_until_unhealthy(self) -> None:
        """Repeat the health check periodically. Return when it fails, or when a call cannot connect to the function."""
        while not self._connect_failed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_INTERVAL_SECONDS):
                    await self._connect_failed.wait()
            if not self._connect_failed.is_set() and not await self.check_once():
                return

    def report_connect_failure(self) -> None:
        """Record that a call could not connect to the function, which counts as a failed check."""
        self.failure_reason = "it refused a call's connection"
        self._connect_failed.set()

    async def check_once(self) -> bool:
        """Run one health check, and return whether it passed."""
        self.checks += 1
        check, name = self._check, self._name
        expected = "SERVING" if check.grpc else check.expected_status
        status, is_unreachable = None, True
        try:
            async with asyncio.timeout(check.timeout.total_seconds()):
                status = await (self._probe_grpc() if check.grpc else self._probe_http(self._host))
        except TimeoutError:
            reason, is_unreachable = f"{name} timed out after {check.timeout.total_seconds():g} s", False
        except ConnectionRefusedError:
            reason = f"nothing listens at {self._target}"
        except OSError as error:
            reason = f"{name} failed: {error.strerror or error}"
        except ConnectionBroken as error:
            reason = f"{name} failed: {error}"
        else:
            reason, is_unreachable = f"{name} answered {status}, not {expected}", False
        self.failure_reason, self.status, self.is_unreachable = reason, status, is_unreachable
        return status == expected

    async def accepts_any_host(self) -> bool:
        """Return whether the health check also passes with a `Host` that the function cannot know."""
        with suppress(OSError, ConnectionBroken):
            async with asyncio.timeout(self._check.timeout.total_seconds()):
                return not self._check.grpc and await self._probe_http(_UNKNOWN_HOST) == self._check.expected_status
        return False

    async def _probe_grpc(self) -> str:
        from fnplane_relay.worker import grpc

        return await grpc.check_health(*self._address)

    async def _probe_http(self, host: bytes) -> int:
        connection = await self._pool.connect()
        try:
            connection.request("GET", self._check.uri.encode(), [(b"host", host)], b"connection: close\r\n", b"", True)
            await connection.read_headers()
            self.server = dict(connection.headers).get(b"server", b"")
            while not (await connection.read())[1]:
                pass
            return connection.status
        finally:
            connection.close()
