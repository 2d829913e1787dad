"""Chooses the TLS certificates of a Helm installation, and the CAs that it trusts.

This covers the control plane and the bundled servers: the Cassandra, NATS and OpenBao that the chart installs.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import certifi
from cryptography import x509

from fnplane_contracts.errors import Misconfigured
from fnplane_kube.client import KubernetesClient
from fnplane_launcher.jobs import pki
from fnplane_launcher.jobs.kubernetes import read_secret
from fnplane_launcher.jobs.settings import CA_SECRET, MAIN_NAMESPACE, TlsPlan


@dataclass
class CertificateSet:
    """An installation's own CA, its server certificate, and the CAs that it trusts."""

    private_cas: list[x509.Certificate] = field(default_factory=list)
    ca: pki.KeyPair | None = None
    server: pki.KeyPair | None = None
    """The TLS certificate and key that the control plane presents to callers.

    It is set only in the TLS mode `selfSigned`, in which fnplane's own Helm jobs issue the certificate.
    """
    members_ca: str = ""
    """The CA certificates, in PEM, that verify the Helm chart's Cassandra, NATS and OpenBao servers.

    Those servers accept any machine as a peer if it has a certificate signed by one of these CAs. An external CA also
    signs certificates for unrelated machines, so it is never included.
    """

    @property
    def files(self) -> dict[str, str]:
        """The files of the ConfigMap that distributes the trusted CA certificates, by file name.

        `ca.crt` holds the installation's private CAs, with which clusters and callers verify the control plane.
        `bundle.pem` also holds the public CAs. fnplane's services use that file, because they connect to registries and
        identity providers too.
        """
        own_chain = self.ca.chain if self.ca else []
        return {
            "ca.crt": pki.to_pem(self.private_cas),
            "bundle.pem": pki.to_pem(self.private_cas + own_chain + _public_cas()),
        }


async def resolve_certificates(kubernetes: KubernetesClient, tls: TlsPlan, now: datetime) -> CertificateSet:
    """Read or generate the certificates that the TLS settings in `tls` require, and return them.

    This writes nothing to Kubernetes, so an error leaves the installation unchanged.
    """
    certificates = CertificateSet(pki.parse_ca_bundle(tls.trust_bundle, now, "tls.trustBundle"))
    if tls.own_authority or tls.servers:
        certificates.ca = await read_ca(kubernetes, now) or pki.new_ca(now)
        # During a rotation, the trust bundle has both the old and the new CA of the control plane.
        certificates.members_ca = pki.to_pem([*certificates.ca.chain, *filter(pki.is_own_ca, certificates.private_cas)])
        if tls.own_authority:
            certificates.private_cas += certificates.ca.chain
        if tls.mode == "selfSigned":
            certificates.server = await public_certificate(kubernetes, tls, certificates.ca, now)
    if tls.mode == "existingSecret":
        for namespace, host_name in tls.namespaces.items():
            source = f"tls.existingSecret: the Secret {namespace}/{tls.secret}"
            files = await read_secret(kubernetes, tls.secret, namespace)
            pair = pki.KeyPair.parse(files, source)
            certificates.private_cas += pki.parse_ca_bundle(files.get("ca.crt", ""), now, f"{source}'s ca.crt")
            pair.verify(
                host_name or pair.first_host_name(source), certificates.private_cas + _public_cas(), now, source
            )
    return certificates


async def read_ca(kubernetes: KubernetesClient, now: datetime) -> pki.KeyPair | None:
    """Return the control plane's own CA from its Secret, or None if there is none. Raise if it is not valid."""
    source = f"The Secret {MAIN_NAMESPACE}/{CA_SECRET}"
    if not (files := await read_secret(kubernetes, CA_SECRET, MAIN_NAMESPACE)):
        return None
    ca = pki.KeyPair.parse(files, source)
    pki.parse_ca_bundle(pki.to_pem(ca.chain), now, source)
    return ca


async def public_certificate(kubernetes: KubernetesClient, tls: TlsPlan, ca: pki.KeyPair, now: datetime) -> pki.KeyPair:
    """Return the certificate that the control plane presents to callers and clusters in TLS mode `selfSigned`.

    That is the existing certificate, unless it is missing or due for renewal, or its CA or host names have changed. A
    new one is then issued, which the caller must store.
    """
    files = await read_secret(kubernetes, tls.secret, MAIN_NAMESPACE)
    current = pki.KeyPair.parse(files, f"The Secret {MAIN_NAMESPACE}/{tls.secret}") if files else None
    return pki.renew_if_due(current, ca, tls.names, now)


def member_files(files: Mapping[str, str], names: list[str], ca: pki.KeyPair, now: datetime) -> dict[str, str]:
    """Return the certificate files for the Secret of a server, like OpenBao, that fnplane's chart installs.

    `files` is the Secret's current content. The certificate in it is kept unless it is invalid or due for renewal, or
    its CA or host names have changed.

    The control plane's own CA always signs these certificates, even if the installation otherwise uses cert-manager.
    This avoids a circular dependency: cert-manager may need OpenBao to sign certificates, and OpenBao needs a
    certificate in order to start.
    """
    current = None
    with suppress(KeyError, Misconfigured):
        current = pki.KeyPair.parse({"tls.crt": files["member.crt"], "tls.key": files["member.key"]}, "The Secret")
    pair = pki.renew_if_due(current, ca, names, now, client_auth=True).files
    return {
        "member.crt": pair["tls.crt"],
        "member.key": pair["tls.key"],
        "member.pem": pair["tls.key"] + pair["tls.crt"],  # Cassandra reads both from one file.
    }


def _public_cas() -> list[x509.Certificate]:
    with warnings.catch_warnings(action="ignore"):  # Some old root certificates have the serial number 0.
        return x509.load_pem_x509_certificates(Path(certifi.where()).read_bytes())
