"""The cluster `local`, which `up` registers through the same routes as any other."""

import json
from contextlib import nullcontext

import httpx
from joserfc.jwk import KeySet

from fnplane_agent.app import Membership
from fnplane_core.bus import Bus
from fnplane_core.clients.base import Credential
from fnplane_core.clients.icms import ClusterKeys, IcmsClient, Registration
from fnplane_core.identity import DEFAULT_ACCOUNT, tokens
from fnplane_core.identity.clusters import HOST_ISSUER, host_token
from fnplane_core.service.probes import VERSION

NAME = "local"


async def join(http: httpx.AsyncClient, admin: Credential, bus: Bus) -> Membership:
    """Its key lives only as long as this process: each start registers a new one under the same cluster id."""
    icms = IcmsClient(http, admin)
    key = tokens.new_signing_key()
    jwks = json.dumps(KeySet([key]).as_dict(private=False))
    known = {(it.nca_id, it.cluster_name): it.cluster_id for it in await icms.clusters_open_to(DEFAULT_ACCOUNT)}
    if cluster_id := known.get((DEFAULT_ACCOUNT, NAME)):
        await icms.replace_cluster_keys(cluster_id, ClusterKeys(jwks=jwks, oidc_issuer=HOST_ISSUER))
    else:
        registration = Registration(
            cluster_name=NAME,
            cluster_group_name=NAME,
            nca_id=DEFAULT_ACCOUNT,
            cloud_provider="NCP",
            region=NAME,
            nvca_version=VERSION,
            jwks=jwks,
            oidc_issuer=HOST_ISSUER,
        )
        cluster_id = (await icms.register_cluster(DEFAULT_ACCOUNT, registration)).cluster_id

    async def token() -> str:
        return host_token(key, cluster_id)

    return Membership(cluster_id, token, lambda _: nullcontext(bus))
