from fnplane_api.secrets.store import SecretsInDoubt
from fnplane_api.store import FunctionOwner, Rollout, Version
from fnplane_core.store import Migration, Schema

SCHEMA = Schema("api", (Migration(1, adds=(Version, FunctionOwner, Rollout, SecretsInDoubt)),))
