from fnplane_core.store import Migration, Schema
from fnplane_invocation.store import Ticket, UsageSheet

SCHEMA = Schema("invocation", (Migration(1, adds=(Ticket,)), Migration(2, adds=(Ticket, UsageSheet))))
