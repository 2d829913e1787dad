"""The tables and migrations of the `apikeys` service."""

from fnplane_apikeys.keys.store import ApiKey, KeyAccount, KeyDigest, KeyOwner
from fnplane_apikeys.sessions.store import ConsoleSession
from fnplane_core.service.audit_log import AUDIT_RECORDS
from fnplane_core.store import Migration, Schema
from fnplane_core.store.quota import QuotaLedger

SCHEMA = Schema(
    "apikeys",
    (
        Migration(1, adds=(ApiKey, KeyDigest, KeyOwner)),
        Migration(2, adds=AUDIT_RECORDS),
        Migration(3, adds=(ApiKey, KeyOwner, KeyAccount, ConsoleSession, QuotaLedger)),
    ),
)
