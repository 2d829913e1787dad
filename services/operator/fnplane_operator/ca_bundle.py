"""Validates a bundle of certificate authorities before the agent and its workers are told to trust it."""

from typing import Annotated

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from pydantic import AfterValidator

from fnplane_core.clock import utc_now

_MIN_RSA_BITS = 2048


def _check_bundle(bundle: str) -> str:
    """Reject a PEM bundle that holds a private key, a damaged block, a weak RSA key or only expired certificates."""
    if "PRIVATE KEY" in bundle:
        raise ValueError("holds a private key, which every worker could read. Give only certificates")
    try:
        certificates = x509.load_pem_x509_certificates(bundle.encode())
        keys = [each.public_key() for each in certificates]
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise ValueError("must be certificates in PEM, and cannot be read") from None
    if len(certificates) != bundle.count("-----BEGIN"):
        raise ValueError("has a block that is cut short, or is no certificate")
    for certificate, key in zip(certificates, keys, strict=True):
        if isinstance(key, rsa.RSAPublicKey) and key.key_size < _MIN_RSA_BITS:
            raise ValueError(f"{certificate.subject.rfc4514_string()} has a key of only {key.key_size} bits")
    # An expired certificate may stay beside its replacement.
    if all(each.not_valid_after_utc < utc_now() for each in certificates):
        raise ValueError("has only certificates that have expired")
    return bundle


CaBundle = Annotated[str, AfterValidator(_check_bundle)]
