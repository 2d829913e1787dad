"""The tokens by which an agent proves its cluster.

They have the shape of Kubernetes' projected service account tokens.
"""

from uuid import UUID

from joserfc.jwk import ECKey

from fnplane_core.identity import tokens

AGENT_SUBJECT = "system:serviceaccount:nvca-system:nvca"
AUDIENCE_PREFIX = "nvcf-icms:"
WORKER_SUBJECT = "system:serviceaccount:nvcf-backend:worker"
WORKER_AUDIENCE_PREFIX = "nvcf-worker:"
"""The audience prefix of a worker's projected token, which is bound to the pod named after its instance."""
HOST_ISSUER = "urn:fnplane:host"
"""The `iss` claim of a host without Kubernetes, which signs its own tokens."""


def sign_host_token(key: ECKey, cluster_id: UUID, now: float | None = None) -> str:
    """Sign a ten-minute agent token with the key of a host that does not run Kubernetes."""
    claims = {"iss": HOST_ISSUER, "sub": AGENT_SUBJECT, "aud": [f"{AUDIENCE_PREFIX}{cluster_id}"]}
    return tokens.sign(key, claims, lifetime=600, now=now)
