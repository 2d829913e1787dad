from fnplane_apikeys.keys.store import ApiKey, KeyDigest, KeyOwner
from fnplane_core.store import Migration, Schema

SCHEMA = Schema("apikeys", (Migration(1, adds=(ApiKey, KeyDigest, KeyOwner)),))
