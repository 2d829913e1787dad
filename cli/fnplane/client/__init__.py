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
    Bundle,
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
    Sharing,
    Specification,
    Stats,
    Storage,
    Task,
    Traffic,
    Usage,
    Version,
)
from fnplane.client.registries import RegistryCredential
from fnplane.client.secrets import Secret

__all__ = [
    "Account",
    "Answer",
    "AsyncClient",
    "Bundle",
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
    "RegistryCredential",
    "Result",
    "Secret",
    "Sharing",
    "Specification",
    "Stats",
    "Storage",
    "Task",
    "TimedOut",
    "Traffic",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "Usage",
    "Version",
]
