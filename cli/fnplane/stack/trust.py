"""The certificate that the plane shows to others, and the authorities that its services trust."""

import warnings
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import certifi
from cryptography import x509

from fnplane.stack import pki
from fnplane.stack.objects import read_secret
from fnplane.stack.plan import AUTHORITY, HOME, Tls
from fnplane_core.kubernetes.client import Kubernetes


@dataclass
class Trust:
    private: list[x509.Certificate] = field(default_factory=list)
    authority: pki.Pair | None = None
    server: pki.Pair | None = None
    """Only if it is for us to write."""

    @property
    def files(self) -> dict[str, str]:
        """`ca.crt` is for clusters and callers. The services also dial registries and identity providers."""
        return {"ca.crt": pki.pem(self.private), "bundle.pem": pki.pem(self.private) + pki.pem(_public())}


async def decide(kubernetes: Kubernetes, tls: Tls, now: datetime) -> Trust:
    """It only reads, so that a refusal changes nothing."""
    trust = Trust(pki.bundle(tls.trust_bundle, now, "tls.trustBundle"))
    if tls.own_authority:
        source = f"The Secret {HOME}/{AUTHORITY}"
        files = await read_secret(kubernetes, AUTHORITY, HOME)
        trust.authority = pki.Pair.parse(files, source) if files else pki.new_authority(now)
        trust.private += pki.bundle(pki.pem(trust.authority.chain), now, source)
    if tls.mode == "selfSigned" and trust.authority:
        files = await read_secret(kubernetes, tls.secret, HOME)
        present = pki.Pair.parse(files, f"The Secret {HOME}/{tls.secret}") if files else None
        trust.server = pki.renewed(present, trust.authority, tls.names, now)
    if tls.mode == "existingSecret":
        for namespace, dialed in tls.namespaces.items():
            source = f"tls.existingSecret: the Secret {namespace}/{tls.secret}"
            files = await read_secret(kubernetes, tls.secret, namespace)
            pair = pki.Pair.parse(files, source)
            trust.private += pki.bundle(files.get("ca.crt", ""), now, f"{source}'s ca.crt")
            pair.verify(dialed or pair.first_name(source), trust.private + _public(), now, source)
    return trust


def _public() -> list[x509.Certificate]:
    with warnings.catch_warnings(action="ignore"):  # Some old roots have the serial number 0.
        return x509.load_pem_x509_certificates(Path(certifi.where()).read_bytes())
