"""A substitute for cert-manager in tests.

It has Vault issue the certificate that a Certificate object asks for. Like cert-manager, it takes all of its
configuration from that object and from the ClusterIssuer that the object names.
"""

import ssl
from ipaddress import ip_address

import httpx2 as httpx
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from fnplane_launcher.jobs import pki
from tests.support.plane import ok
from tests.support.waiting import DEADLINE

NAMESPACE = "cert-manager"


def issue(stack, certificate):
    """Issue a certificate for a `Certificate` resource, as cert-manager would, and return it as DER.

    The vault signs the certificate. The certificate and its key are stored in the Secret that the resource names.
    """
    cluster, spec = stack.cluster, certificate["spec"]
    issuer = spec["issuerRef"]["name"]
    vault = cluster.get("clusterissuer", issuer)["spec"]["vault"]
    vault_auth = vault["auth"]["kubernetes"]
    as_cert_manager = ["--namespace", NAMESPACE, "--as", f"system:serviceaccount:{NAMESPACE}:cert-manager"]
    account = vault_auth["serviceAccountRef"]["name"]
    token = cluster.kubectl("create", "token", account, "--audience", f"vault://{issuer}", *as_cert_manager).strip()

    key = ec.generate_private_key(ec.SECP256R1())
    addresses = [x509.IPAddress(ip_address(each)) for each in spec["ipAddresses"]]
    names = x509.SubjectAlternativeName([*map(x509.DNSName, spec["dnsNames"]), *addresses])
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(names, True).sign(key, SHA256())
    body = {"csr": request.public_bytes(Encoding.PEM).decode(), "ttl": spec["duration"], "common_name": ""}
    body |= {"alt_names": ",".join(spec["dnsNames"]), "ip_sans": ",".join(spec["ipAddresses"])}

    server = httpx.URL(vault["server"])
    service, namespace = server.host.split(".")[:2]
    address = cluster.get("service", service, namespace=namespace)["spec"]["clusterIP"]
    reference = vault["caBundleSecretRef"]
    trust = ssl.create_default_context(cadata=stack.secret(reference["name"], NAMESPACE)[reference["key"]])
    with httpx.Client(
        base_url=server.copy_with(host=address),
        verify=trust,
        event_hooks={"request": [lambda request: request.extensions.update(sni_hostname=server.host)]},
        timeout=DEADLINE,
        trust_env=False,
    ) as http:
        auth = ok(http.post(f"{vault_auth['mountPath']}/login", json={"role": vault_auth["role"], "jwt": token}))[
            "auth"
        ]
        http.headers["x-vault-token"] = auth["client_token"]
        signed = ok(http.post(f"/v1/{vault['path']}", json=body))["data"]["certificate"]
        assert http.get("/v1/secret/data/fnplane/ess/master-keys").status_code == 403

    pair = pki.KeyPair(x509.load_pem_x509_certificates(signed.encode()), key)
    changes = {"stringData": pair.files}
    cluster.patch("secret", spec["secretName"], changes=changes, namespace=certificate["metadata"]["namespace"])
    return pair.chain[0].public_bytes(Encoding.DER)
