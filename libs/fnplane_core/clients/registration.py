"""Registers a cluster with the control plane.

A cluster that is a single host has its own key pair, with which its agent authenticates.
"""

import base64
import json
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated
from uuid import UUID

from joserfc.errors import JoseError
from joserfc.jwk import ECKey, KeySet
from pydantic import BeforeValidator
from pydantic_settings import NoDecode

from fnplane_contracts.clusters import AccountOrAll, ClusterAccessUpdate, ClusterView
from fnplane_contracts.errors import Conflict, Invalid
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import HOST_ISSUER, ClusterKeys, ClusterRegistration, sign_host_token
from fnplane_core.settings import split_commas


@dataclass(frozen=True)
class HostIdentity:
    """A host's cluster id, and the private key with which its agent signs tokens."""

    cluster_id: UUID
    key: ECKey

    async def token(self) -> str:
        return sign_host_token(self.key, self.cluster_id)

    def encode(self) -> str:
        """Encode the host's cluster id and private key as one shell-safe word, for FNPLANE_CLUSTER_KEY.

        The result is a secret.
        """
        jwk = self.key.as_dict(private=True) | {"cluster": str(self.cluster_id)}
        return base64.urlsafe_b64encode(json.dumps(jwk, separators=(",", ":")).encode()).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> "HostIdentity":
        try:
            jwk = json.loads(base64.urlsafe_b64decode(text + "=="))
            return cls(UUID(jwk.pop("cluster")), ECKey.import_key(jwk))
        except (ValueError, KeyError, TypeError, AttributeError, JoseError):
            raise ValueError("must be the whole key that `fnplane cluster register` printed") from None


OpenTo = Annotated[list[AccountOrAll] | None, NoDecode, BeforeValidator(split_commas)]
"""The type of a setting that lists, with commas, the accounts that may use a cluster besides its owner."""


@dataclass(frozen=True)
class RegistrationOptions:
    """The options for registering a new cluster, or registering an existing one again."""

    region: str
    provider: str
    replace_key: bool
    """If a cluster of this name exists, keep its ids and replace its keys. The old keys stop working."""
    open_to: list[str] | None = None
    """The other accounts that may use the cluster. None leaves an existing cluster's list unchanged."""
    keep_instances: bool = False
    """Whether the cluster's running instances keep serving when the cluster's keys are replaced.

    By default, replacing the keys revokes every credential that was obtained with the old keys, including those of the
    instances. Set this only if the old keys did not leak.
    """


async def register_cluster(
    icms: IcmsClient, account: str, name: str, keys: ClusterKeys, options: RegistrationOptions
) -> ClusterView:
    """Register a cluster with these public keys, and return the cluster.

    If the account already has a cluster of this name, raise `Invalid` unless `options.replace_key` is set. With that
    option, replace the existing cluster's keys, and return the cluster as it was before the change.
    """

    async def find_existing() -> ClusterView | None:
        return next(
            (candidate for candidate in await icms.clusters_of(account) if candidate.cluster_name == name), None
        )

    if cluster := await find_existing():
        if not options.replace_key:
            raise Invalid(f"A cluster named {name} already exists. --replace-key gives it a new key.")
        if options.open_to is not None:
            await icms.set_cluster_access(
                account, cluster.cluster_id, ClusterAccessUpdate(authorized_nca_ids=options.open_to)
            )
        await icms.replace_cluster_keys(cluster.cluster_id, keys.changed(keep_instances=options.keep_instances))
        return cluster
    names = {"cluster_name": name, "cluster_group_name": name, "nca_id": account, "authorized_nca_ids": options.open_to}
    details = {"region": options.region, "cloud_provider": options.provider, "nvca_version": version("fnplane")}
    await icms.register_cluster(account, ClusterRegistration.model_validate(names | details | keys.model_dump()))
    if cluster := await find_existing():
        return cluster
    raise Conflict(f"Cluster {name} was deleted as it was registered.")


async def register_host(icms: IcmsClient, account: str, name: str, options: RegistrationOptions) -> HostIdentity:
    """Generate a key pair for a host, register the host with the public key, and return its identity."""
    key = tokens.new_signing_key()
    keys = ClusterKeys(jwks=json.dumps(KeySet([key]).as_dict(private=False)), oidc_issuer=HOST_ISSUER)
    return HostIdentity((await register_cluster(icms, account, name, keys, options)).cluster_id, key)
