"""The input of the `prepare` and `renew` jobs, which the Helm chart passes in the variable FNPLANE_PLAN."""

from typing import Literal

from fnplane_contracts.base import ApiModel
from fnplane_core.settings import Settings

MAIN_NAMESPACE = "nvcf"
CA_SECRET, TRUST_CONFIG_MAP, ISSUER_TRUST_SECRET = "fnplane-authority", "fnplane-trust", "fnplane-issuer-trust"


class TlsPlan(ApiModel):
    """The certificates that an installation needs, and where they come from."""

    mode: Literal["selfSigned", "certManager", "existingSecret", "plaintext"]
    """Where the TLS certificate that the control plane presents to callers and clusters comes from."""
    secret: str
    """The name of the Kubernetes Secret that holds the certificate which the control plane presents to callers."""
    namespaces: dict[str, str]
    """The host names of the servers that present the control plane's TLS certificate, by Kubernetes namespace.

    Each is the name that the control plane's own pods use to reach that server over TLS. It is empty if no pod does so.
    If the admin supplies the certificate, it must be valid for all these host names.
    """
    names: list[str]
    """The host names that the control plane's certificate must cover when fnplane issues it, in mode `selfSigned`."""
    own_authority: bool
    """Whether the control plane's own CA, rather than an external one, signs the control plane's certificate.

    That is the certificate which callers and clusters see.
    """
    trust_bundle: str
    """Additional CA certificates to trust, in PEM."""
    servers: dict[str, list[str]]
    """The host names of each server that the chart installs, such as Cassandra, by server name.

    Each server listed here gets a certificate for those names from the control plane's own CA.
    """
    issuer_namespace: str
    """The Kubernetes namespace of cert-manager, or "" if cert-manager does not use the bundled OpenBao.

    The bundled OpenBao is the one that fnplane's Helm chart installs. To request certificates from it, cert-manager
    needs a CA certificate that verifies it. That CA certificate is written to this namespace.
    """


class InstallPlan(ApiModel):
    """The namespaces, Secrets and certificates that an installation needs."""

    namespace: str
    """The Helm release's namespace, which holds the Secrets that the admin supplies."""
    holders: dict[str, str]
    """The Kubernetes namespace of each fnplane service and each server that the chart installs, by name.

    Each of them gets a Secret called `fnplane-<name>` in its namespace.
    """
    trusting: list[str]
    """The namespaces that get a ConfigMap of trusted CA certificates.

    The pods in these namespaces need the certificates to verify the servers that they connect to.
    """
    pull_secrets: list[str]
    """The names of the image pull Secrets to copy from the Helm release's namespace to fnplane's others."""
    cassandra_hosts: str
    """Cassandra's hosts, comma-separated."""
    cassandra_secret: str
    """The name of the Secret with the credentials for the admin's own Cassandra.

    It is empty if the Helm chart installs Cassandra.
    """
    openbao_secret: str
    """The name of the Secret with the credentials for the admin's own OpenBao.

    It is empty if the Helm chart installs OpenBao.
    """
    nats_routes: list[str]
    """The addresses at which the NATS servers that the Helm chart installs connect to each other."""
    tls: TlsPlan


class PrepareSettings(Settings):
    """The settings of the Helm chart's jobs that prepare an installation and renew its certificates."""

    plan: InstallPlan
    """What the installation needs, as JSON that the Helm chart generates."""
