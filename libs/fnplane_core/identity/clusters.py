"""How a cluster proves its identity: the tokens that it signs, and the requests that register its keys.

The tokens have the shape of Kubernetes' projected service account tokens. Request models normally belong in
`fnplane_contracts`. These are here instead, because validating their public keys needs the joserfc library.
"""

import json
from contextlib import suppress
from typing import Annotated, Self
from uuid import UUID

from joserfc.jwk import ECKey
from pydantic import AfterValidator, Field, StrictBool, field_validator, model_validator

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ApiModel
from fnplane_contracts.clusters import MAX_CLUSTER_NAME_LENGTH, ClusterName, ClusterUpdate
from fnplane_contracts.errors import PreconditionFailed, TooLarge
from fnplane_core.identity import tokens

AGENT_SUBJECT = "system:serviceaccount:nvca-system:nvca"
AUDIENCE_PREFIX = "nvcf-icms:"
WORKER_SUBJECT = "system:serviceaccount:nvcf-backend:worker"
WORKER_AUDIENCE_PREFIX = "nvcf-worker:"
"""The prefix of the `aud` claim in a worker's Kubernetes service account token.

The full claim is this prefix followed by the cluster's id. The claim does not need to name the worker's instance,
because Kubernetes puts the pod's name in the token, and that name identifies the instance.
"""
HOST_ISSUER = "urn:fnplane:host"
"""The `iss` claim in the self-signed tokens of an agent that runs on a host without Kubernetes."""

_MAX_KEY_SET_BYTES = 65_536


def sign_host_token(key: ECKey, cluster_id: UUID, now: float | None = None) -> str:
    """Sign a ten-minute agent token with the key of a host that does not run Kubernetes."""
    claims = {"iss": HOST_ISSUER, "sub": AGENT_SUBJECT, "aud": [f"{AUDIENCE_PREFIX}{cluster_id}"]}
    return tokens.sign(key, claims, lifetime=600, now=now)


def _has_private_member(jwks: str) -> bool:
    with suppress(ValueError, TypeError, KeyError, RecursionError):  # `parse_key_set` reports these.
        return any("d" in key for key in json.loads(jwks)["keys"] if isinstance(key, dict))
    return False


def _check_public_key_set(jwks: str) -> str:
    if len(jwks.encode()) > _MAX_KEY_SET_BYTES:
        raise ValueError(f"can be at most {_MAX_KEY_SET_BYTES} bytes long")
    # Importing a large private RSA key takes seconds, so one is refused by its text.
    if _has_private_member(jwks) or any(key.is_private for key in tokens.parse_key_set(jwks)):
        raise ValueError("must hold only public keys")
    return jwks


KeySetText = Annotated[str, AfterValidator(_check_public_key_set)]


class ClusterRegistration(ClusterUpdate):
    """A request to register a cluster."""

    cluster_name: ClusterName
    """The cluster's name: lower-case letters, digits and hyphens."""
    nca_id: AccountId
    """The account that owns the cluster."""
    jwks: KeySetText = ""
    """The public keys that verify the agent's tokens, as a JSON Web Key Set. Without them no agent can connect."""
    oidc_issuer: Annotated[str, Field(max_length=2048)] = ""
    """The issuer of the agent's tokens. Required with `jwks`."""

    @field_validator("cluster_name", mode="before")
    @classmethod
    def _check_name_length(cls, name: object) -> object:
        if isinstance(name, str) and len(name) > MAX_CLUSTER_NAME_LENGTH:
            raise PreconditionFailed(f"clusterName can be at most {MAX_CLUSTER_NAME_LENGTH} characters long.")
        return name

    @model_validator(mode="after")
    def _require_issuer(self) -> Self:
        if self.jwks and not self.oidc_issuer:
            raise ValueError("oidcIssuer is required with jwks")
        return self


class ClusterKeys(ApiModel):
    """A request to replace the keys that verify a cluster's agent."""

    jwks: KeySetText
    """The new public keys, as a JSON Web Key Set."""
    oidc_issuer: Annotated[str, Field(max_length=2048)] | None = None
    """The new issuer of the agent's tokens, if it changes."""
    keep_instances: StrictBool = False
    """Whether running instances keep their credentials when the cluster's keys are replaced.

    Set it only if no old key leaked.
    """

    @field_validator("jwks", mode="before")
    @classmethod
    def _check_size(cls, jwks: object) -> object:
        if isinstance(jwks, str) and len(jwks.encode()) > _MAX_KEY_SET_BYTES:
            raise TooLarge(f"jwks can be at most {_MAX_KEY_SET_BYTES} bytes long.")
        return jwks
