"""The tables and migrations of the `ess` service."""

from fnplane_core.store import Migration, Schema
from fnplane_ess.envelope import DataKey
from fnplane_ess.secrets.store import StoredSecret

SCHEMA = Schema("ess", (Migration(1, adds=(DataKey, StoredSecret)),))
