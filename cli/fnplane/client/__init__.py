"""The Python client for fnplane: `Client`, and `AsyncClient` with the same methods for asyncio.

Only the names that this package exports are stable. Its modules may change.
"""

from fnplane.client.asynchronous import AsyncClient
from fnplane.client.blocking import Client
from fnplane.client.errors import (
    CallFailed,
    Conflict,
    Error,
    Forbidden,
    Invalid,
    NotFound,
    TimedOut,
    Unauthenticated,
    Unavailable,
    Unreachable,
)
from fnplane.client.models import (
    Account,
    Answer,
    Caller,
    Cluster,
    ClusterOffer,
    Deployment,
    Event,
    Function,
    Instance,
    InstanceType,
    Key,
    LogLine,
    Result,
    Specification,
    Stats,
    Task,
    Traffic,
    Usage,
    Version,
)

__all__ = [
    "Account",
    "Answer",
    "AsyncClient",
    "CallFailed",
    "Caller",
    "Client",
    "Cluster",
    "ClusterOffer",
    "Conflict",
    "Deployment",
    "Error",
    "Event",
    "Forbidden",
    "Function",
    "Instance",
    "InstanceType",
    "Invalid",
    "Key",
    "LogLine",
    "NotFound",
    "Result",
    "Specification",
    "Stats",
    "Task",
    "TimedOut",
    "Traffic",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "Usage",
    "Version",
]
