"""The input of the `prepare` and `renew` jobs, which the Helm chart passes in the variable FNPLANE_PLAN."""

from typing import Literal

from fnplane_contracts.base import ApiModel
from fnplane_core.settings import Settings

MAIN_NAMESPACE = "nvcf"
CA_SECRET, TRUST_CONFIG_MAP, ISSUER_TRUST_SECRET = "fnplane-authority", "fnplane-trust", "fnplane-issuer-trust"


class TlsPlan(ApiModel):
    """The certificates that an installation needs, and where they come from."""

    mode: Literal["selfSigned", "certManager", "existingSecret", "plaintext"]
    """The source of the certificate that callers and clusters see."""
    secret: str
    """The name of the Secret that holds that certificate."""
    namespaces: dict[str, str]
    """The namespaces in which a server mounts the Secret, each with the host name that the control plane's pods use."""
    names: list[str]
    """The host names that a self-signed certificate must cover."""
    own_authority: bool
    """Whether the control plane's own CA signs the certificate that callers and clusters see."""
    trust_bundle: str
    """Additional CA certificates to trust, in PEM."""
    servers: dict[str, list[str]]
    """The bundled servers that get a certificate from the control plane's own CA, each with its host names."""
    issuer_namespace: str
    """cert-manager's namespace, if cert-manager has to verify the bundled OpenBao. Otherwise it is empty."""


class InstallPlan(ApiModel):
    """The namespaces, Secrets and certificates that an installation needs."""

    namespace: str
    """The Helm release's namespace, which holds the Secrets that the admin supplies."""
    holders: dict[str, str]
    """The namespace of each service and bundled server. Its Secret in that namespace is `fnplane-<holder>`."""
    trusting: list[str]
    """The namespaces that get the CA bundle, because their pods make outbound connections."""
    pull_secrets: list[str]
    """The image pull Secrets to copy into each namespace."""
    cassandra_hosts: str
    """Cassandra's hosts, comma-separated."""
    cassandra_secret: str
    """The Secret with the credentials of an existing Cassandra. It is empty if the bundled one is used."""
    openbao_secret: str
    """The Secret with the credentials of an existing OpenBao. It is empty if the bundled one is used."""
    nats_routes: list[str]
    """The addresses of the bundled NATS cluster's members."""
    tls: TlsPlan


class PrepareSettings(Settings):
    """The settings of the `prepare` and `renew` jobs."""

    plan: InstallPlan
    """What the installation needs, as JSON that the Helm chart generates."""
