"""Issues certificates from the control plane's own CA, and validates certificates that an admin supplies."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from ipaddress import ip_address
from typing import Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from cryptography.x509.verification import Criticality, ExtensionPolicy, PolicyBuilder, Store, VerificationError

from fnplane_contracts.errors import Misconfigured

_CA_LIFETIME = timedelta(days=20 * 365)
_SERVER_LIFETIME = timedelta(days=2 * 365)  # Apple's clients reject a lifetime over 825 days.
_RENEWAL_AGE = timedelta(days=30)
_CLOCK_SKEW = timedelta(hours=1)
_CA_NAME = "fnplane authority"
_ANY_CRITICALITY = Criticality.AGNOSTIC


@dataclass(frozen=True)
class KeyPair:
    """A certificate chain and its private key. The chain is the certificate followed by any intermediates."""

    chain: list[x509.Certificate]
    key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

    @classmethod
    def parse(cls, files: dict[str, str], source: str) -> Self:
        """Parse the `tls.crt` and `tls.key` of a Kubernetes Secret. `source` names the Secret in errors.

        Raise `Misconfigured` if either is missing or malformed, if the key is weak or is neither ECDSA nor RSA, or if
        the key does not match the certificate.
        """
        try:
            chain = x509.load_pem_x509_certificates(files["tls.crt"].encode())
            key = load_pem_private_key(files["tls.key"].encode(), None)
        except (KeyError, ValueError, TypeError, UnsupportedAlgorithm):
            raise Misconfigured(f"{source} must exist, with tls.crt and an unencrypted tls.key in PEM.") from None
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) or _is_weak(chain[0]):
            raise Misconfigured(f"{source} needs an ECDSA key, or an RSA key of 2048 bits or more.")
        if key.public_key() != chain[0].public_key():
            raise Misconfigured(f"{source}: tls.key is not the key of tls.crt.")
        return cls(chain, key)

    @property
    def files(self) -> dict[str, str]:
        key = self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return {"tls.crt": to_pem(self.chain), "tls.key": key.decode()}

    def first_host_name(self, source: str) -> str:
        """Return the first DNS name or IP address that the certificate covers.

        In a wildcard name, the `*` is replaced with an ordinary label, so that the result is a valid host name.
        """
        for extension in self.chain[0].extensions:
            if isinstance(extension.value, x509.SubjectAlternativeName):
                for host in extension.value:
                    if isinstance(host, x509.DNSName | x509.IPAddress):
                        return str(host.value).replace("*", "any")
        raise Misconfigured(f"{source} names no host among its subject alternative names.")

    def verify(self, name: str, trusted: list[x509.Certificate], now: datetime, source: str) -> None:
        """Verify the certificate as a client that connects to `name` would. Raise `Misconfigured` if it is invalid."""
        policy = PolicyBuilder().store(Store(trusted)).time(now)
        # Relax the default Web PKI rules, which are stricter than any of fnplane's clients.
        policy = policy.extension_policies(
            ca_policy=ExtensionPolicy.permit_all().require_present(x509.BasicConstraints, _ANY_CRITICALITY, None),
            ee_policy=ExtensionPolicy.permit_all().require_present(x509.SubjectAlternativeName, _ANY_CRITICALITY, None),
        )
        try:
            policy.build_server_verifier(_general_name(name)).verify(self.chain[0], self.chain[1:])
        except VerificationError as error:
            raise Misconfigured(
                f"{source} must be valid now, name {name}, and lead to its ca.crt, to tls.trustBundle or to a "
                f"public authority ({error})."
            ) from None


def new_ca(now: datetime) -> KeyPair:
    """Generate a self-signed CA that may sign server certificates, but no intermediate CA."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _common_name(f"{_CA_NAME} {now:%Y-%m-%d %H:%M:%S}")
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    builder = _certificate_builder(name, name, key, now, _CA_LIFETIME)
    builder = builder.add_extension(x509.BasicConstraints(True, 0), True).add_extension(signs_certificates, True)
    return KeyPair([builder.sign(key, hashes.SHA256())], key)


def is_own_ca(certificate: x509.Certificate) -> bool:
    """Return whether a certificate is a CA that fnplane generated, judging by its common name."""
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return any(str(name.value).startswith(_CA_NAME) for name in names)


def renew_if_due(
    current: KeyPair | None, ca: KeyPair, names: Sequence[str], now: datetime, *, client_auth: bool = False
) -> KeyPair:
    """Return the certificate and key `current` if they can still be used, and otherwise issue new ones.

    The certificate can still be used if it is under 30 days old, is signed by `ca`, and covers exactly the host names
    in `names`.
    """
    hosts = x509.SubjectAlternativeName([_general_name(name) for name in names])
    if current and timedelta() <= now - current.chain[0].not_valid_before_utc < _RENEWAL_AGE:
        with suppress(ValueError, TypeError, InvalidSignature, x509.ExtensionNotFound):
            current.chain[0].verify_directly_issued_by(ca.chain[0])
            if current.chain[0].extensions.get_extension_for_class(x509.SubjectAlternativeName).value == hosts:
                return current
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _certificate_builder(ca.chain[0].subject, _common_name("fnplane"), key, now, _SERVER_LIFETIME)
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca.key.public_key())
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, *([ExtendedKeyUsageOID.CLIENT_AUTH] if client_auth else [])]
    for extension in (hosts, signer, x509.ExtendedKeyUsage(usages)):
        builder = builder.add_extension(extension, False)
    return KeyPair([builder.sign(ca.key, hashes.SHA256())], key)


def parse_ca_bundle(text: str, now: datetime, source: str) -> list[x509.Certificate]:
    """Parse a PEM bundle of CA certificates.

    Raise `Misconfigured` if the bundle holds a private key. Also raise it if any certificate has expired, has a weak
    key, or is not a CA.
    """
    if not text.strip():
        return []
    if "PRIVATE KEY" in text:
        raise Misconfigured(f"{source} holds a private key. Give only certificates, and replace that key.")
    try:
        certificates = x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        certificates = []
    if not certificates or len(certificates) != text.count("-----BEGIN"):
        raise Misconfigured(f"{source} must be whole certificates in PEM.")
    for certificate in certificates:
        if problem := _ca_problem(certificate, now):
            raise Misconfigured(f"{source}: {certificate.subject.rfc4514_string()} {problem}. Remove it.")
    return certificates


def to_pem(certificates: Sequence[x509.Certificate]) -> str:
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in dict.fromkeys(certificates))


def _ca_problem(certificate: x509.Certificate, now: datetime) -> str | None:
    if certificate.not_valid_after_utc < now:
        return "has expired"
    if _is_weak(certificate):
        return "has a key that is too short"
    constraints = [
        extension.value for extension in certificate.extensions if isinstance(extension.value, x509.BasicConstraints)
    ]
    return None if constraints and constraints[0].ca else "is not an authority"


def _is_weak(certificate: x509.Certificate) -> bool:
    key = certificate.public_key()
    return bool(getattr(key, "key_size", 2048) < (256 if isinstance(key, ec.EllipticCurvePublicKey) else 2048))


def _certificate_builder(
    issuer: x509.Name, subject: x509.Name, key: ec.EllipticCurvePrivateKey, now: datetime, lifetime: timedelta
) -> x509.CertificateBuilder:
    public = key.public_key()
    builder = x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), now - _CLOCK_SKEW, now + lifetime
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _general_name(name: str) -> x509.DNSName | x509.IPAddress:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name)
