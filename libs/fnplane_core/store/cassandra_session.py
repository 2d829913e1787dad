"""The connection to a Cassandra ring.

It wraps the driver's thread-based API in coroutines, and raises the driver's errors as `Unavailable`.
"""

import asyncio
import ipaddress
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import unquote, urlsplit

import cassandra
from cassandra import ConsistencyLevel
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile, NoHostAvailable, Session
from cassandra.connection import ConnectionBusy, ConnectionException
from cassandra.io.libevreactor import LibevConnection
from cassandra.policies import (
    ConstantReconnectionPolicy,
    ConstantSpeculativeExecutionPolicy,
    FallthroughRetryPolicy,
    RetryPolicy,
)
from cassandra.protocol import ErrorMessage, ServerError
from cassandra.query import PreparedStatement, SimpleStatement, dict_factory

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.store.cassandra_nodes import ResponsiveNodesFirstPolicy
from fnplane_core.store.interface import PAGE_ROWS

_CONNECT_SECONDS = 3.0
_SCHEMA_SECONDS = 30.0
_AGREEMENT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.5
_REPAIR_ROWS = 100
_MAX_IN_FLIGHT = 256  # Far below the number of requests at which the driver blocks its caller.

_DRIVER_ERRORS = (cassandra.DriverException, NoHostAvailable, ConnectionException, ErrorMessage, OSError)
_REJECTIONS = (cassandra.InvalidRequest, cassandra.ReadFailure, cassandra.Unauthorized)
_NOT_RUN_ERRORS = (NoHostAvailable, cassandra.RequestValidationException)
_NO_RESPONSE_ERRORS = (NoHostAvailable, cassandra.OperationTimedOut, TimeoutError)


class StatementRejected(Unavailable):
    """A node rejected the statement, for example for an unknown table or column, or a missing permission."""


class UnknownOutcome(Unavailable):
    """Raised when a CQL statement was sent to Cassandra, but may or may not have run."""


class Page(NamedTuple):
    """One page of a query's rows. `next` is the paging state of the following page, or None on the last."""

    rows: list[dict[str, Any]]
    next: bytes | None


@dataclass(frozen=True)
class CassandraAddress:
    """The contact points and credentials from a `cassandra://` URL."""

    hosts: tuple[tuple[str, int], ...]
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse a `cassandra://` URL. A host without a port uses the first host's port, or else 9042."""
        with suppress(ValueError):  # Do not chain the parser's error, which quotes the URL and its password.
            scheme, _, rest = url.removesuffix("/").partition("://")
            credentials, at, hosts = rest.rpartition("@")
            user, colon, password = credentials.partition(":")
            parts = [urlsplit(f"//{host}") for host in hosts.split(",")]
            only_hosts = ",".join(part.netloc for part in parts if part.hostname) == hosts != ""
            if scheme == "cassandra" and only_hosts and (not at or (user and colon)):
                addresses = tuple((str(part.hostname), part.port or parts[0].port or 9042) for part in parts)
                return cls(addresses, unquote(user), unquote(password)) if at else cls(addresses, None, None)
        raise Misconfigured("The store's URL must look like cassandra://[USER:PASSWORD@]HOST[:PORT][,HOST...].")


@dataclass(frozen=True)
class _Connection:
    session: Session
    prepared: dict[str, PreparedStatement] = field(default_factory=dict)


class _RetryTimedOutReads(RetryPolicy):  # type: ignore[misc]  # The driver has no types.
    """A retry policy that repeats a read which Cassandra timed out, until the request's own timeout ends it."""

    def on_read_timeout(self, query: object, **details: object) -> tuple[int, None]:
        return self.RETRY, None


class _RaiseServerErrors(_RetryTimedOutReads):
    """A retry policy that also raises a node's internal error.

    The default policy would try the other nodes, and then report that none is available, which looks like an outage.
    """

    def on_request_error(self, query: object, consistency: int, error: Exception, retry_num: int) -> tuple[int, None]:
        return self.RETHROW if isinstance(error, ServerError) else self.RETRY_NEXT_HOST, None


class CassandraSession:
    """An asynchronous Cassandra session that connects on first use.

    `timeout` is how many seconds a request waits for Cassandra.

    If every node is down the session reconnects from scratch, as the host names may resolve to new addresses by then.
    """

    def __init__(
        self, address: CassandraAddress, datacenter: str | None, tls: ssl.SSLContext | None, *, timeout: float
    ) -> None:
        self._address = address
        self._datacenter = datacenter
        self._tls = tls
        self.timeout = timeout
        self._threads = ThreadPoolExecutor(4, "cassandra")
        self._in_flight = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._preparing = asyncio.Lock()
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._closed = False
        self._down_reason = ""
        self._unresponsive_at = float("-inf")
        """The monotonic time at which a request last got no response from any Cassandra node.

        The next response from a node clears it.
        """

    async def read(
        self, cql: str, values: Sequence[object], *, page: bytes | None = None, rows: int = PAGE_ROWS
    ) -> Page:
        async with self._request() as connection:
            statement = (await self._prepare(connection, cql)).bind(values)
            statement.is_idempotent, statement.fetch_size = True, rows
            return await _send(connection.session, statement, self.timeout, page)

    async def write(self, cql: str, values: Sequence[object], *, timeout: float) -> dict[str, Any]:
        """Run a conditional statement at most once, and return its single result row."""
        async with self._request() as connection:
            statement = (await self._prepare(connection, cql)).bind(values)
            # If the driver retried a write that had applied, the retry would fail its condition like a lost race.
            statement.retry_policy = FallthroughRetryPolicy()
            return (await _send(connection.session, statement, timeout)).rows[0]

    async def run(self, cql: str, *, changes_schema: bool = False) -> None:
        """Run a statement without preparing it. The statement must be safe to repeat."""
        statement = SimpleStatement(cql, retry_policy=_RaiseServerErrors())
        async with self._request() as connection:
            try:
                await _send(connection.session, statement, _SCHEMA_SECONDS if changes_schema else self.timeout)
            except ServerError as error:  # A node that is still creating a table fails a query of it this way.
                raise StatementRejected(_describe_error(error)) from error

    async def read_all_replicas(self, cql: str) -> None:
        """Read all of a query's rows at consistency ALL, to trigger read repair on every replica."""
        statement, page = SimpleStatement(cql, consistency_level=ConsistencyLevel.ALL, fetch_size=_REPAIR_ROWS), None
        while True:
            async with self._request() as connection:
                if not (page := (await _send(connection.session, statement, _SCHEMA_SECONDS, page)).next):
                    return

    async def members(self) -> Counter[str]:
        """Return the number of Cassandra nodes in each datacenter, including nodes that are down."""
        return Counter(node.datacenter for node in await self._nodes())

    async def all_are_up(self) -> bool:
        # The driver does not monitor the nodes of other datacenters, so their state is None.
        return all(node.is_up is not False for node in await self._nodes())

    async def await_schema_agreement(self) -> bool:
        """Wait briefly for all nodes to agree on the schema, and return whether they do.

        The driver waits automatically after its own schema changes, but not after those of another process.
        """
        async with self._request() as connection:
            self._require_open()
            wait = connection.session.cluster.control_connection.wait_for_schema_agreement
            return bool(await asyncio.wrap_future(self._threads.submit(wait, wait_time=_AGREEMENT_SECONDS)))

    @asynccontextmanager
    async def acquire(self, lock: asyncio.Lock | asyncio.Semaphore) -> AsyncIterator[None]:
        """Hold a lock or semaphore during the `with` block, but fail fast if Cassandra is down.

        Raise `Unavailable` if another request found Cassandra unresponsive while the caller was waiting for the lock.
        Without this check, each waiting caller would send its own request and time out in turn. The last caller would
        then wait for the sum of all those timeouts.
        """
        arrived_at = time.monotonic()
        async with lock:
            if self._unresponsive_at > arrived_at:
                raise Unavailable(self._down_reason)
            yield

    async def close(self) -> None:
        self._closed = True
        if self._connecting:
            await asyncio.shield(self._connecting)
        self._disconnect()
        await asyncio.to_thread(self._threads.shutdown)

    async def _nodes(self) -> list[Any]:
        async with self._request() as connection:
            nodes = connection.session.cluster.metadata.all_hosts()
        # An address in the URL may not belong to a member, or may be a member's second address.
        return list({node.host_id: node for node in nodes if node.host_id and node.datacenter}.values())

    @asynccontextmanager
    async def _request(self) -> AsyncIterator[_Connection]:
        connection = self._connection or await self._connect()
        async with self.acquire(self._in_flight):
            try:
                yield connection
            except _DRIVER_ERRORS as error:
                if isinstance(error, _NO_RESPONSE_ERRORS):
                    self._mark_unresponsive(error)
                    if connection is self._connection and not connection.session.get_pool_state():
                        self._disconnect()
                if isinstance(error, _REJECTIONS):
                    raise StatementRejected(_describe_error(error)) from error
                raise (Unavailable if isinstance(error, _NOT_RUN_ERRORS) else UnknownOutcome)(
                    _describe_error(error)
                ) from error
            self._unresponsive_at = float("-inf")

    async def _prepare(self, connection: _Connection, cql: str) -> PreparedStatement:
        if cql not in connection.prepared:
            async with self.acquire(self._preparing), asyncio.timeout(self.timeout):
                while cql not in connection.prepared:
                    self._require_open()
                    with suppress(cassandra.OperationTimedOut):  # The driver's own limit is fixed at 10 s.
                        statement = await asyncio.wrap_future(self._threads.submit(connection.session.prepare, cql))
                        connection.prepared[cql] = statement
        return connection.prepared[cql]

    async def _connect(self) -> _Connection:
        self._require_open()
        if self._connecting is None or self._connecting.done():
            if time.monotonic() - self._unresponsive_at < _RECONNECT_SECONDS:
                raise Unavailable(self._down_reason)
            self._connecting = asyncio.create_task(self._try_to_connect())
        # All callers share one attempt, which continues after they time out.
        if not (await asyncio.wait([self._connecting], timeout=self.timeout + 1))[0]:
            self._mark_unresponsive(TimeoutError())
        if self._connection is None:
            raise Unavailable(self._down_reason)
        return self._connection

    async def _try_to_connect(self) -> None:
        """Connect to Cassandra, or record why that failed.

        The driver tries the hosts in turn, so its limit for each is short. An attempt that was slow to fail is repeated
        until the session's timeout. One that failed quickly, as with a wrong password or a closed port, is not.
        """
        deadline = time.monotonic() + self.timeout
        while self._connection is None:
            started_at = time.monotonic()
            try:
                self._connection = _Connection(await asyncio.wrap_future(self._threads.submit(self._open_session)))
                self._unresponsive_at = float("-inf")
            except Exception as error:
                self._mark_unresponsive(error)
                failed_quickly = time.monotonic() - started_at < _CONNECT_SECONDS
                if failed_quickly or time.monotonic() >= deadline or self._closed:
                    return

    def _open_session(self) -> Session:
        address = self._address
        profile = ExecutionProfile(
            ResponsiveNodesFirstPolicy(self._datacenter),
            consistency_level=ConsistencyLevel.LOCAL_QUORUM,
            serial_consistency_level=ConsistencyLevel.LOCAL_SERIAL,
            row_factory=dict_factory,
            retry_policy=_RetryTimedOutReads(),
            # A frozen node appears up until a heartbeat fails, so also send a slow read to the next node.
            speculative_execution_policy=ConstantSpeculativeExecutionPolicy(0.5, max_attempts=2),
        )
        cluster = Cluster(
            list(address.hosts),
            port=address.hosts[0][1],
            auth_provider=PlainTextAuthProvider(address.user, address.password) if address.user else None,
            ssl_context=self._tls,
            ssl_options=_certificate_name(address) if self._tls else None,
            connection_class=LibevConnection,
            execution_profiles={EXEC_PROFILE_DEFAULT: profile},
            protocol_version=4,  # Version 5 adds checksums, which this driver computes in Python.
            reconnection_policy=ConstantReconnectionPolicy(1, max_attempts=None),
            connect_timeout=_CONNECT_SECONDS,
            control_connection_timeout=_CONNECT_SECONDS,
            idle_heartbeat_interval=5,
            idle_heartbeat_timeout=self.timeout + 2,  # A failed heartbeat ends the connection's requests.
            prepare_on_all_hosts=False,  # It would wait for a frozen node. Each node prepares on first use.
            schema_metadata_enabled=False,
            token_metadata_enabled=False,
            monitor_reporting_enabled=False,
        )
        try:
            return cluster.connect()
        except BaseException:
            cluster.shutdown()
            raise

    def _disconnect(self) -> None:
        if self._connection:
            self._threads.submit(self._connection.session.cluster.shutdown)
            self._connection = None

    def _require_open(self) -> None:
        if self._closed:
            raise Unavailable("The store is closed.")

    def _mark_unresponsive(self, error: Exception) -> None:
        self._down_reason, self._unresponsive_at = _describe_error(error), time.monotonic()


async def _send(session: Session, statement: object, timeout: float, page: bytes | None = None) -> Page:
    """Execute a statement and return one page of its result."""
    nodes: ResponsiveNodesFirstPolicy = session.get_execution_profile(EXEC_PROFILE_DEFAULT).load_balancing_policy
    async with asyncio.timeout(timeout + 0.5):  # The driver's own timers stop when its last connection closes.
        while True:
            try:
                response = session.execute_async(statement, timeout=timeout, paging_state=page)
                await _finished(response)
                nodes.record_attempts(response.attempted_hosts, response.coordinator_host)
                result = response.result()
                return Page(result.current_rows, result.paging_state)
            except NoHostAvailable as error:
                # While a socket's buffer is full, the driver rejects statements instead of queueing them, so retry.
                if not any(isinstance(cause, ConnectionBusy) for cause in error.errors.values()):
                    raise
            await asyncio.sleep(0.005)


def _finished(response: Any) -> asyncio.Future[None]:
    finished: Future[None] = Future()

    def finish(_: object) -> None:  # Runs on the driver's thread, perhaps after the caller was cancelled.
        with suppress(InvalidStateError):
            finished.set_result(None)

    response.add_callbacks(finish, finish)
    return asyncio.wrap_future(finished)


def _certificate_name(address: CassandraAddress) -> dict[str, str] | None:
    """Return TLS options that check the nodes' certificates against the host name in the Cassandra URL.

    Return None unless the URL has exactly one host, given as a name. The driver knows nodes only by IP address, so
    without these options it expects each certificate to contain the node's IP address.
    """
    name = address.hosts[0][0]
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return None
    return {"server_hostname": name} if len(address.hosts) == 1 else None


def _describe_error(error: BaseException) -> str:
    if isinstance(error, NoHostAvailable):
        if not (error.errors and isinstance(error.errors, dict)):
            return "Cassandra cannot be used: no node of the datacenter is up."
        error = next(iter(error.errors.values()))
    if isinstance(error, cassandra.OperationTimedOut | TimeoutError):
        return "Cassandra cannot be used: it does not answer in time."
    if isinstance(error, cassandra.UnresolvableContactPoints):
        return "Cassandra cannot be used: its host name is unknown."
    return f"Cassandra cannot be used: {str(error).rstrip('.')}."
