"""The store schema of the `invocation` service, and its migrations."""

from fnplane_core.store import Migration, Schema
from fnplane_invocation.ratelimit.counters import RateCounter
from fnplane_invocation.store import PendingCall, ResultPart, UsageBatch

SCHEMA = Schema(
    "invocation",
    (
        Migration(1, adds=(PendingCall,)),
        Migration(2, adds=(PendingCall, UsageBatch)),
        Migration(3, adds=(PendingCall, ResultPart, UsageBatch, RateCounter)),
    ),
)
