"""The tables of the `api` service, and their migrations."""

from fnplane_api.accounts.store import Account, AccountClient
from fnplane_api.assets.store import Asset, AssetLink
from fnplane_api.registries.store import RegistryCredentials, RegistryInDoubt
from fnplane_api.secrets.store import SecretsInDoubt
from fnplane_api.sharing.store import Sharing, SharingLead
from fnplane_api.store import FunctionOwner, Rollout, Version
from fnplane_api.telemetries.store import AccountTelemetries, TelemetryInDoubt
from fnplane_api.traffic.store import Split
from fnplane_core.audit import AUDIT_RECORDS
from fnplane_core.quota import QuotaLedger
from fnplane_core.store import Migration, Schema

SCHEMA = Schema(
    "api",
    (
        Migration(1, adds=(Version, FunctionOwner, Rollout, SecretsInDoubt)),
        Migration(
            2,
            adds=(
                RegistryCredentials,
                RegistryInDoubt,
                Account,
                AccountClient,
                QuotaLedger,
                *AUDIT_RECORDS,
                Sharing,
                SharingLead,
                Asset,
                AssetLink,
                AccountTelemetries,
                TelemetryInDoubt,
                Split,
            ),
        ),
        Migration(3, adds=(Account, AssetLink)),
    ),
)
