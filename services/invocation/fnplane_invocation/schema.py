"""The store schema of the `invocation` service, and its migrations."""

from fnplane_core.store import Migration, Schema
from fnplane_invocation.counter_store import RateCounter
from fnplane_invocation.store import ResultPart, Ticket, UsageSheet

SCHEMA = Schema(
    "invocation",
    (
        Migration(1, adds=(Ticket,)),
        Migration(2, adds=(Ticket, UsageSheet)),
        Migration(3, adds=(Ticket, ResultPart, UsageSheet, RateCounter)),
    ),
)
