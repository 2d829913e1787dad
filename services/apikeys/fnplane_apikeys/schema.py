from fnplane_apikeys.keys.store import ApiKey, KeyDigest, KeyOwner
from fnplane_core.audit import AUDIT_RECORDS
from fnplane_core.store import Migration, Schema

SCHEMA = Schema("apikeys", (Migration(1, adds=(ApiKey, KeyDigest, KeyOwner)), Migration(2, adds=AUDIT_RECORDS)))
