"""Verifies the tokens of agents and workers, and determines which cluster a token belongs to.

A token is verified against the public keys that were registered for its cluster. Keys are never fetched from the issuer
that a token names. The issuer does not identify the cluster either, because many clusters may use the same issuer name.
"""

from uuid import UUID

from fnplane_contracts.errors import HeadersTooLarge, Unauthenticated
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import AGENT_SUBJECT, AUDIENCE_PREFIX, WORKER_AUDIENCE_PREFIX, WORKER_SUBJECT
from fnplane_core.identity.tokens import Claims, UnknownSigner, UnverifiedToken
from fnplane_icms.inventory.store import Cluster
from fnplane_kube.names import chart_namespace

_MAX_TOKEN_BYTES = 2048
_KEY_MISMATCH_MESSAGE = "This cluster's keys do not match the registered ones. Register its present keys as cluster {}."


class TokenMismatch(Unauthenticated):
    """Raised when a token has a valid signature, but names the wrong cluster or an unregistered issuer."""


def require_size_limit(token: str) -> str:
    if len(token.encode()) > _MAX_TOKEN_BYTES:
        raise HeadersTooLarge(f"A cluster's token can be {_MAX_TOKEN_BYTES} bytes long.")
    return token


def audience_suffixes(token: str, prefix: str) -> list[str]:
    """Return the token's audiences that start with `prefix`, with the prefix removed. The token is not verified."""
    return [
        audience.removeprefix(prefix) for audience in UnverifiedToken.of(token).audiences if audience.startswith(prefix)
    ]


def cluster_id_of(token: str, prefix: str = AUDIENCE_PREFIX) -> UUID:
    """Return the id of the one cluster that the token's audience names. The token is not verified."""
    try:
        (id,) = map(UUID, audience_suffixes(require_size_limit(token), prefix))
    except ValueError as error:
        raise Unauthenticated(f"The token's audience must name exactly one cluster, as {prefix}<id>.") from error
    return id


def verify_agent(token: str, cluster: Cluster | None) -> Cluster:
    """Verify that a token belongs to the cluster's agent and return the cluster, or raise `Unauthenticated`."""
    return _verify(token, cluster, AUDIENCE_PREFIX, AGENT_SUBJECT)[0]


def verify_worker(token: str, cluster: Cluster | None, instance_id: str) -> Cluster:
    """Verify that a token belongs to the worker of this instance, and return the cluster.

    The token is a Kubernetes service account token, which names the pod that it was issued to. Normally that pod must
    be named after the instance. A task that runs a Helm chart is an exception, because each of the chart's pods has a
    worker. A token of the `default` service account in the instance's own Kubernetes namespace is therefore accepted
    from any pod.
    """
    chart_subject = f"system:serviceaccount:{chart_namespace(instance_id)}:default"
    cluster, claims = _verify(token, cluster, WORKER_AUDIENCE_PREFIX, WORKER_SUBJECT, chart_subject)
    match claims:
        case {"kubernetes.io": {"pod": {"name": name}}} if name == instance_id or claims["sub"] == chart_subject:
            return cluster
    raise Unauthenticated("The token is not bound to the pod of this instance.")


def _verify(token: str, cluster: Cluster | None, prefix: str, *subjects: str) -> tuple[Cluster, Claims]:
    if cluster is None:
        raise Unauthenticated("There is no such cluster. Register it again.")
    if not cluster.jwks:
        raise Unauthenticated(_KEY_MISMATCH_MESSAGE.format(cluster.id))
    keys, issuer = tokens.parse_key_set(cluster.jwks), UnverifiedToken.of(token).issuer
    try:
        claims = tokens.verify(token, keys, issuer=issuer, audience=f"{prefix}{cluster.id}")
    except UnknownSigner as error:
        raise Unauthenticated(_KEY_MISMATCH_MESSAGE.format(cluster.id)) from error
    if claims["sub"] not in subjects:
        raise Unauthenticated(f"The token's subject must be {subjects[0]}.")
    if issuer != cluster.issuer:
        raise TokenMismatch("The token's issuer (iss) is not the registered one. Register the cluster's keys again.")
    return cluster, claims
