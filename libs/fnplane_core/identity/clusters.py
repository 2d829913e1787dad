"""How an agent proves which cluster it is: with a token shaped like Kubernetes' projected service account token."""

from uuid import UUID

from joserfc.jwk import ECKey

from fnplane_core.identity import tokens

AGENT_SUBJECT = "system:serviceaccount:nvca-system:nvca"
AUDIENCE_PREFIX = "nvcf-icms:"
WORKER_SUBJECT = "system:serviceaccount:nvcf-backend:worker"
WORKER_AUDIENCE_PREFIX = "nvcf-worker:"
"""A worker in a pod has a projected token too. It is bound to that pod, which is named after its instance."""
HOST_ISSUER = "urn:fnplane:host"
"""The `iss` of a host without Kubernetes, which signs its own tokens."""


def host_token(key: ECKey, cluster_id: UUID, now: float | None = None) -> str:
    claims = {"iss": HOST_ISSUER, "sub": AGENT_SUBJECT, "aud": [f"{AUDIENCE_PREFIX}{cluster_id}"]}
    return tokens.sign(key, claims, lifetime=600, now=now)
