"""Registering a host without Kubernetes as a cluster. It proves itself with a key pair of its own."""

import base64
import json
from dataclasses import dataclass
from uuid import UUID

from joserfc.errors import JoseError
from joserfc.jwk import ECKey, KeySet

from fnplane_core.clients.icms import ClusterKeys, IcmsClient, Registration
from fnplane_core.errors import Invalid
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import HOST_ISSUER, host_token
from fnplane_core.service.probes import VERSION


@dataclass(frozen=True)
class HostIdentity:
    cluster_id: UUID
    key: ECKey

    async def token(self) -> str:
        return host_token(self.key, self.cluster_id)

    def encode(self) -> str:
        """One word, safe in a shell. It is a secret."""
        jwk = self.key.as_dict(private=True) | {"cluster": str(self.cluster_id)}
        return base64.urlsafe_b64encode(json.dumps(jwk, separators=(",", ":")).encode()).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> "HostIdentity":
        try:
            jwk = json.loads(base64.urlsafe_b64decode(text + "=="))
            return cls(UUID(jwk.pop("cluster")), ECKey.import_key(jwk))
        except (ValueError, KeyError, TypeError, AttributeError, JoseError):
            raise ValueError("must be the whole key that `fnplane cluster register` printed") from None


async def register(
    icms: IcmsClient, account: str, name: str, *, region: str, provider: str, replace_key: bool
) -> HostIdentity:
    """With `replace_key`, a cluster that already has the name keeps its id, and its old key stops working."""
    key = tokens.new_signing_key()
    jwks = json.dumps(KeySet([key]).as_dict(private=False))
    for cluster in await icms.clusters_of(account):
        if cluster.cluster_name == name:
            if not replace_key:
                raise Invalid(f"A cluster named {name} already exists. --replace-key gives it a new key.")
            await icms.replace_cluster_keys(cluster.cluster_id, ClusterKeys(jwks=jwks, oidc_issuer=HOST_ISSUER))
            return HostIdentity(cluster.cluster_id, key)
    fields = {"cluster_name": name, "cluster_group_name": name, "nca_id": account, "region": region}
    registration = Registration.model_validate(
        fields | {"cloud_provider": provider, "nvca_version": VERSION, "jwks": jwks, "oidc_issuer": HOST_ISSUER}
    )
    return HostIdentity((await icms.register_cluster(account, registration)).cluster_id, key)
