from fnplane_core.store import Migration, Schema
from fnplane_invocation.store import Ticket

SCHEMA = Schema("invocation", (Migration(1, adds=(Ticket,)),))
