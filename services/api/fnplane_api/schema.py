"""The tables of the `api` service, and their migrations."""

from fnplane_api.accounts.store import Account, AccountClient
from fnplane_api.assets.store import Asset, AssetLink
from fnplane_api.bundles.store import Bundle, BundleOwner, Chunk
from fnplane_api.registries.store import RegistryCredentials, RegistryIntent
from fnplane_api.rollouts.store import EndedRollout, RolloutLock
from fnplane_api.secrets.store import RecordMarker, SecretsIntent
from fnplane_api.telemetries.store import AccountTelemetries, TelemetryIntent
from fnplane_api.versions.sharing import Sharing, SharingIndex
from fnplane_api.versions.store import DeploymentIndex, FunctionOwner, FunctionVersion
from fnplane_api.versions.traffic_split import TrafficSplit
from fnplane_core.service.audit_log import AUDIT_RECORDS
from fnplane_core.store import Migration, Schema
from fnplane_core.store.quota import QuotaLedger

SCHEMA = Schema(
    "api",
    (
        Migration(1, adds=(FunctionVersion, FunctionOwner, DeploymentIndex, SecretsIntent)),
        Migration(
            2,
            adds=(
                RegistryCredentials,
                RegistryIntent,
                Account,
                AccountClient,
                QuotaLedger,
                *AUDIT_RECORDS,
                Sharing,
                SharingIndex,
                Asset,
                AssetLink,
                AccountTelemetries,
                TelemetryIntent,
                TrafficSplit,
            ),
        ),
        Migration(3, adds=(Account, AssetLink)),
        Migration(
            4, adds=(Bundle, BundleOwner, Chunk, FunctionVersion, RecordMarker, RolloutLock, EndedRollout, Asset)
        ),
    ),
)
