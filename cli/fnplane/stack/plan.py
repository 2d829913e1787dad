"""What the chart asks of `prepare` and `renew`, in the variable FNPLANE_PLAN."""

from typing import Literal

from fnplane_core.settings import Settings
from fnplane_core.wire import Wire

HOME = "nvcf"
AUTHORITY, TRUST, ISSUER_TRUST = "fnplane-authority", "fnplane-trust", "fnplane-issuer-trust"


class Tls(Wire):
    mode: Literal["selfSigned", "certManager", "existingSecret", "plaintext"]
    secret: str
    namespaces: dict[str, str]
    """Those in which a server mounts the secret, each with the name by which the plane's own pods dial it."""
    names: list[str]
    own_authority: bool
    """Whether the plane's own authority signs the certificate that callers and clusters see."""
    trust_bundle: str
    servers: dict[str, list[str]]
    """The bundled servers that get a certificate from the plane's own authority, each with its host names."""
    issuer_namespace: str
    """cert-manager's namespace, if it has to verify the bundled OpenBao."""


class Plan(Wire):
    namespace: str
    """The release's, in which the operator's own Secrets are."""
    holders: dict[str, str]
    """The namespace of each service and server. Its Secret there is `fnplane-<holder>`."""
    trusting: list[str]
    """The namespaces whose pods dial out."""
    pull_secrets: list[str]
    cassandra_hosts: str
    cassandra_secret: str
    """The login of an existing Cassandra."""
    openbao_secret: str
    nats_routes: list[str]
    tls: Tls


class PrepareSettings(Settings):
    plan: Plan
