"""Chooses the certificates that the control plane and its bundled servers present, and the CAs that they trust."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import certifi
from cryptography import x509

from fnplane.stack import pki
from fnplane.stack.objects import read_secret
from fnplane.stack.plan import AUTHORITY, HOME, Tls
from fnplane_core.errors import Misconfigured
from fnplane_core.kubernetes.client import Kubernetes


@dataclass
class Trust:
    """An installation's own CA, its server certificate, and the CAs that it trusts."""

    private: list[x509.Certificate] = field(default_factory=list)
    authority: pki.Pair | None = None
    server: pki.Pair | None = None
    """The certificate that callers see. It is set only if these jobs issue it, in the mode `selfSigned`."""
    members_ca: str = ""
    """The CAs that verify the bundled servers, in PEM.

    Any certificate that they signed counts as a cluster member, so this never includes an external CA.
    """

    @property
    def files(self) -> dict[str, str]:
        """The trust ConfigMap's files.

        `ca.crt` has the private CAs, for clusters and callers. `bundle.pem` adds the public CAs for the services, which
        also connect to registries and identity providers.
        """
        own = self.authority.chain if self.authority else []
        return {"ca.crt": pki.pem(self.private), "bundle.pem": pki.pem(self.private + own + _public())}


async def decide(kubernetes: Kubernetes, tls: Tls, now: datetime) -> Trust:
    """Return the certificates that the TLS plan calls for. This writes nothing, so an error changes nothing."""
    trust = Trust(pki.bundle(tls.trust_bundle, now, "tls.trustBundle"))
    if tls.own_authority or tls.servers:
        trust.authority = await read_authority(kubernetes, now) or pki.new_authority(now)
        # During a rotation, the trust bundle has both the old and the new CA of the control plane.
        trust.members_ca = pki.pem([*trust.authority.chain, *filter(pki.is_planes_authority, trust.private)])
        if tls.own_authority:
            trust.private += trust.authority.chain
        if tls.mode == "selfSigned":
            trust.server = await public_certificate(kubernetes, tls, trust.authority, now)
    if tls.mode == "existingSecret":
        for namespace, dialed in tls.namespaces.items():
            source = f"tls.existingSecret: the Secret {namespace}/{tls.secret}"
            files = await read_secret(kubernetes, tls.secret, namespace)
            pair = pki.Pair.parse(files, source)
            trust.private += pki.bundle(files.get("ca.crt", ""), now, f"{source}'s ca.crt")
            pair.verify(dialed or pair.first_name(source), trust.private + _public(), now, source)
    return trust


async def read_authority(kubernetes: Kubernetes, now: datetime) -> pki.Pair | None:
    """Return the control plane's own CA from its Secret, or None if there is none. Raise if it is not valid."""
    source = f"The Secret {HOME}/{AUTHORITY}"
    if not (files := await read_secret(kubernetes, AUTHORITY, HOME)):
        return None
    authority = pki.Pair.parse(files, source)
    pki.bundle(pki.pem(authority.chain), now, source)
    return authority


async def public_certificate(kubernetes: Kubernetes, tls: Tls, authority: pki.Pair, now: datetime) -> pki.Pair:
    """Return the certificate that callers and clusters see in the mode `selfSigned`, renewed if that is due."""
    files = await read_secret(kubernetes, tls.secret, HOME)
    present = pki.Pair.parse(files, f"The Secret {HOME}/{tls.secret}") if files else None
    return pki.renewed(present, authority, tls.names, now)


def member_files(files: Mapping[str, str], names: list[str], authority: pki.Pair, now: datetime) -> dict[str, str]:
    """Return the certificate files for a bundled server's Secret, keeping those in `files` until renewal is due.

    The control plane's own CA signs these in every mode. cert-manager could not, because it signs through the vault.
    """
    present = None
    with suppress(KeyError, Misconfigured):
        present = pki.Pair.parse({"tls.crt": files["member.crt"], "tls.key": files["member.key"]}, "The Secret")
    pair = pki.renewed(present, authority, names, now, client_auth=True).files
    return {
        "member.crt": pair["tls.crt"],
        "member.key": pair["tls.key"],
        "member.pem": pair["tls.key"] + pair["tls.crt"],  # Cassandra reads both from one file.
    }


def _public() -> list[x509.Certificate]:
    with warnings.catch_warnings(action="ignore"):  # Some old root certificates have the serial number 0.
        return x509.load_pem_x509_certificates(Path(certifi.where()).read_bytes())
