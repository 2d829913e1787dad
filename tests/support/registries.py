"""Helpers that add registry credentials to an account."""

import base64

from tests.support.plane import ok

CREDENTIALS = "/v2/nvcf/registry-credentials"


def encode_credentials(text):
    return base64.b64encode(text.encode()).decode()


def try_add_credential(plane, host, name="main", value="me:pass:word", kind="CONTAINER", **fields):
    body = {
        "registryHostname": host,
        "secret": {"name": name, "value": encode_credentials(value)},
        "artifactTypes": [kind],
    }
    return plane.http.post(CREDENTIALS, json=body | fields)


def add_credential(*args, **options):
    """Add a registry credential, and return its id."""
    return ok(try_add_credential(*args, **options))["registryCredential"]["registryCredentialId"]
